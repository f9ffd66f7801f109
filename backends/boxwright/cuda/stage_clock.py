"""Times a batch's stages on the GPU's own clock, without making the host wait."""

from itertools import pairwise
from typing import Any

from boxwright.cuda import quick_calls
from boxwright.cuda.driver import call, cu
from boxwright.cuda.stream import Stream
from boxwright.usage import Usage


class StageClock:
    def __init__(self, stream: Stream, usage: Usage) -> None:
        self._stream = stream
        self._usage = usage
        self._spare: list[Any] = []
        self._marks: list[tuple[str, Any]] = []
        self._passed: list[tuple[str, Any]] = []

    def begin(self, stage: str) -> None:
        """Work queued from here on counts towards `stage`, or towards nothing if that is empty."""
        if self._marks and self._marks[-1][0] == stage:
            return
        event = self._spare.pop() if self._spare else call(cu.cuEventCreate, 0)
        call(quick_calls.cuEventRecord, event, self._stream.handle)
        self._marks.append((stage, event))

    def wait(self, sleep: bool) -> None:
        """Wait for the stream. Stages that nobody adds up first are during the next wait, at no cost."""
        self.begin("")
        marks, self._marks = self._marks, []
        self.add_up()
        if sleep:
            self._stream.sleep_until_idle()
        else:
            self._stream.synchronize()
        self._passed = marks

    def add_up(self) -> None:
        marks, self._passed = self._passed, []
        self._spare += [event for _, event in marks]
        for (stage, start), (_, stop) in pairwise(marks):
            if stage:
                self._usage.spend(stage, call(quick_calls.cuEventElapsedTime, start, stop) / 1000)
