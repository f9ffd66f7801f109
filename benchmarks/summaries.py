"""Keeps each summary and event that a running `detect` writes, and works out figures from them."""

import json
import os
import threading
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.camera_rig import CameraRig
from benchmarks.footage import RATE
from boxwright_client import BoxwrightError

SUMMARY_EVERY_S = 2
_POLL_S = 0.005


class Summary(NamedTuple):
    written: float  # as all times here, a Unix time
    entries: Mapping[str, Mapping[str, Any]]

    @property
    def frames(self) -> int:
        return sum(entry["frames"] for entry in self.entries.values())


class Recorder:
    """For a folder with `summary.json` and `events.jsonl`. Cameras are named by their numbers in the rig."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.summaries: list[Summary] = []
        self._events: list[tuple[float, bytes]] = []  # with when each was seen
        self._events_read = 0
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._record, daemon=True)

    def __enter__(self) -> "Recorder":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join()

    def answers(self, start: float, end: float, cameras: int) -> dict[str, Any]:
        """Between the summaries nearest to two times. Shares are of what was sent, read or not."""
        first, last = self._nearest(start), self._nearest(end)
        if last.written <= first.written:
            raise BoxwrightError("detect wrote too few summaries")
        rates, counts, latencies = [], Counter[str](), Counter[str]()
        for name in map(str, range(cameras)):
            before, after = first.entries.get(name, {}), last.entries.get(name, {})
            grown = {
                key: after.get(key, 0) - before.get(key, 0)
                for key in ("frames", "dropped", "damaged", "reconnects")
            }
            counts.update(grown)
            latencies += Counter(after.get("latency_ms")) - Counter(before.get("latency_ms"))
            seconds = _clock(after, last.written) - _clock(before, first.written)
            # A camera whose entry has stopped changing must not be excused the rest of the time.
            rates.append(
                grown["frames"]
                / (seconds if seconds > max(0, end - start - 2 * SUMMARY_EVERY_S) else end - start)
            )
        return {
            "seconds": round(last.written - first.written, 1),
            "answered": round(sum(rates) / (cameras * RATE), 4),
            "fps": round(sum(rates), 1),
            "worst_of_fair_share": round(min(rates) * cameras / sum(rates), 3) if any(rates) else 0,
            **{f"p{rank}_ms": _percentile(latencies, rank) for rank in (50, 99)},
            **counts,
            "limited_by": dict(
                Counter(filter(None, (entry.get("limited_by") for entry in last.entries.values())))
            ),
        }

    def crossing_ages(self, start: float, end: float, rig: CameraRig) -> dict[str, Any]:
        """From when a frame was due at its camera until its event is read. It checks `detect`'s own times.

        That is the frame which settles the crossing. The event's `time` is earlier: when it began.
        """
        events = ((seen, json.loads(line)) for seen, line in self._events if start <= seen <= end)
        ages_ms = [
            1000 * rig.age_s(int(event["source"]), event["frame"] / RATE, seen)
            for seen, event in events
            if event["event"] == "cross"
        ]
        ranks = (50, 99) if ages_ms else ()
        return {
            "crossings": len(ages_ms),
            **{f"crossing_p{rank}_ms": round(float(np.percentile(ages_ms, rank))) for rank in ranks},
        }

    def rates(self, started: float) -> dict[int, int]:
        """Frames answered a second since the summary before, by the seconds since the start."""
        return {
            round(later.written - started): round(
                (later.frames - earlier.frames) / (later.written - earlier.written)
            )
            for earlier, later in pairwise([Summary(started, {}), *self.summaries])
        }

    def _nearest(self, moment: float) -> Summary:
        """An empty one if none was written near enough, since later counts would flatter the start."""
        nearest = min(self.summaries, key=lambda each: abs(each.written - moment), default=None)
        return nearest if nearest and nearest.written < moment + SUMMARY_EVERY_S else Summary(moment, {})

    def _record(self) -> None:
        while not self._stopped.wait(_POLL_S):
            # While files are read, the summary has another name.
            for name in ("summary.json", "summary.partial.json"):
                with (
                    suppress(FileNotFoundError, json.JSONDecodeError),
                    (self._folder / name).open("rb") as file,
                ):
                    written = os.fstat(file.fileno()).st_mtime
                    if not self.summaries or written > self.summaries[-1].written:
                        self.summaries.append(Summary(written, json.load(file)))
            with suppress(FileNotFoundError), (self._folder / "events.jsonl").open("rb") as file:
                file.seek(self._events_read)
                lines, seen = [line for line in file if line.endswith(b"\n")], time.time()
                self._events += [(seen, line) for line in lines]
                self._events_read += sum(map(len, lines))


def _clock(entry: Mapping[str, Any], otherwise: float) -> float:
    """When the entry's counts were taken."""
    clock = entry.get("clock")
    return datetime.fromisoformat(clock.replace("Z", "+00:00")).timestamp() if clock else otherwise


def _percentile(frames_by_bound: Mapping[str, int], rank: int) -> float | None:
    """The upper bound of the bucket that holds it."""
    bounds, wanted = sorted(frames_by_bound, key=float), sum(frames_by_bound.values()) * rank / 100
    totals = accumulate(frames_by_bound[bound] for bound in bounds)
    return next((float(bound) for bound, total in zip(bounds, totals, strict=True) if total >= wanted), None)
