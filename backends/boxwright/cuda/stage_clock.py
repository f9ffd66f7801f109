"""Times a batch's stages on the GPU's own clock, without making the host wait."""

from collections.abc import MutableMapping
from itertools import pairwise
from typing import Any

from boxwright.cuda.driver import call, cu
from boxwright.cuda.stream import Stream


class StageClock:
    def __init__(self, stream: Stream, totals: MutableMapping[str, float]) -> None:
        self._stream = stream
        self._totals = totals
        self._spare: list[Any] = []
        self._marks: list[tuple[str, Any]] = []

    def begin(self, stage: str) -> None:
        """Work queued from here on counts towards `stage`, or towards nothing if that is empty."""
        if self._marks and self._marks[-1][0] == stage:
            return
        event = self._spare.pop() if self._spare else call(cu.cuEventCreate, 0)
        call(cu.cuEventRecord, event, self._stream.handle)
        self._marks.append((stage, event))

    def wait(self) -> None:
        """Wait for the stream, then add up the stages."""
        self.begin("")
        marks, self._marks = self._marks, []
        self._spare += [event for _, event in marks]
        self._stream.synchronize()
        for (stage, start), (_, stop) in pairwise(marks):
            if stage:
                self._totals[stage] += call(cu.cuEventElapsedTime, start, stop) / 1000
