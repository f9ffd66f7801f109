"""What a model has done, as its metrics count it."""

import threading
from typing import Literal

from msgspec import Struct, field

Count = Literal[
    "detections",
    "decoder_fallbacks",
    "decoder_failures",
    "non_finite_images",
    "abandoned_requests",
    "queue_microseconds",
    "queued_work_microseconds",
    "video_frames",
    "video_frames_thinned",
    "video_frames_dropped",
    "video_frames_damaged",
    "video_streams_expired",
    "video_decoder_fallbacks",
]
# Why a GPU's video went to software: NVDEC does not take its kind, or would open no decoder for it.
Fallback = Literal["unsupported", "refused"]


class Usage(Struct):
    batch_sizes: list[int] = field(default_factory=list)
    stage_seconds: dict[str, float] = field(default_factory=dict)
    counts: dict[Count, int] = field(default_factory=dict)
    refusals: dict[str, int] = field(default_factory=dict)  # by cause

    def spend(self, stage: str, seconds: float) -> None:
        self.stage_seconds[stage] = self.stage_seconds.get(stage, 0) + seconds

    def count(self, name: Count, amount: int) -> None:
        self.counts[name] = self.counts.get(name, 0) + amount

    def refuse(self, cause: str, amount: int = 1) -> None:
        self.refusals[cause] = self.refusals.get(cause, 0) + amount

    def move_to(self, total: "Usage") -> "Usage":
        """Add all of this to `total`, which is returned, and start again from nothing."""
        total.batch_sizes += self.batch_sizes
        self.batch_sizes.clear()
        while self.stage_seconds:
            total.spend(*self.stage_seconds.popitem())
        while self.counts:
            total.count(*self.counts.popitem())
        while self.refusals:
            total.refuse(*self.refusals.popitem())
        return total


class SharedUsage:
    """What all of a process's threads have counted. Hold `lock` to touch `usage`."""

    def __init__(self) -> None:
        self.usage, self.lock = Usage(), threading.Lock()

    def take_from(self, usage: Usage) -> None:
        with self.lock:
            usage.move_to(self.usage)

    def move_to(self, total: Usage) -> Usage:
        with self.lock:
            return self.usage.move_to(total)
