"""A model's Prometheus metrics. Each update is a round trip to Triton, so they are sent in bulk."""

import ctypes
import time
from typing import Any, get_args

from boxwright.refusal import Cause
from boxwright.usage import Count, Usage

_COUNTERS = {
    "stage_seconds": "Time spent in each stage",
    "images": "Images that went through the network",
    "detections": "Detections returned",
    "decoder_fallbacks": "Images that a GPU model decoded on the CPU",
    "decoder_failures": "Batches that the JPEG engines failed on",
    "non_finite_images": "Images for which the network gave NaN or infinite values",
    "abandoned_requests": "Requests that their clients gave up while they waited",
    "queue_microseconds": "Time that requests waited in Boxwright's own queue",
    "queued_work_microseconds": "Time from their leaving that queue to their answers",
    "video_frames": "Video frames that went through the network",
    "video_frames_thinned": "Video frames passed over for max_fps",
    "video_frames_dropped": "Video frames decoded and passed over, to keep up",
    "video_frames_damaged": "Video frames lost to damaged packets",
    "video_streams_expired": "Video streams whose client went silent",
    "video_decoder_fallbacks": "Video streams that a GPU model decoded on the CPU",
    "refusals": "Requests refused, by cause",
}
_BATCH_BUCKETS = [1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0]


class Metrics:
    def __init__(self, triton: Any, model: str) -> None:
        # Workers share a series, but Triton frees it when the first of them lets go: so none ever does.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        family = triton.MetricFamily
        self._model = model
        self._families = {
            name: family(name=f"boxwright_{name}_total", description=text, kind=family.COUNTER)
            for name, text in _COUNTERS.items()
        }
        self._families["batch_size"] = family(
            name="boxwright_batch_size",
            description="Images in each batch that goes through the network",
            kind=family.HISTOGRAM,
        )
        self._batch_size = self._families["batch_size"].Metric(
            labels={"model": model}, buckets=_BATCH_BUCKETS
        )
        self._families["video_streams"] = family(
            name="boxwright_video_streams", description="Video streams that have a decoder", kind=family.GAUGE
        )
        self._streams: Any = None
        self._streams_shown = 0
        self._counters: dict[tuple[str, ...], Any] = {}
        # A series that starts at zero lets a monitor see its first increase.
        for name in ("images", *get_args(Count)):
            self._add(name, 0)
        for cause in get_args(Cause):
            self._add("refusals", 0, cause=cause)

    def publish(self, usage: Usage) -> None:
        self._add("images", sum(usage.batch_sizes))
        for name, count in usage.counts.items():
            self._add(name, count)
        for stage, seconds in usage.stage_seconds.items():
            self._add("stage_seconds", seconds, stage=stage)
        for cause, count in usage.refusals.items():
            self._add("refusals", count, cause=cause)
        for size in usage.batch_sizes:
            self._batch_size.observe(size)
            time.sleep(0)  # Triton holds Python's lock during each, and a batch may be waiting for it

    def show_streams(self, count: int) -> None:
        """For one front of each runner. It adds its share, since runners and versions share the series."""
        if self._streams is None:
            self._streams = self._families["video_streams"].Metric(labels={"model": self._model})
        if count != self._streams_shown:
            self._streams.increment(count - self._streams_shown)
            self._streams_shown = count

    def _add(self, name: str, amount: float, **labels: str) -> None:
        key = (name, *labels.values())
        if key not in self._counters:
            self._counters[key] = self._families[name].Metric(labels={"model": self._model, **labels})
        if amount:
            self._counters[key].increment(amount)
