"""The runner's results as detections in source pixels."""

from collections.abc import Sequence

import numpy as np

from boxwright.found import Found, to_found
from boxwright.manifest import Detector
from boxwright.runner.messages import Result
from boxwright.usage import Usage
from boxwright.workspace import Kept


class ResultReader:
    def __init__(self, detector: Detector, usage: Usage) -> None:
        self._fields, self._kept_columns = detector.served_fields, detector.kept_columns
        self._usage = usage

    def found(self, results: Sequence[Result]) -> list[Found]:
        found = [
            to_found(self.kept(each), each.placement, each.masks, self._fields, each.cut_short)
            for each in results
        ]
        self._usage.count("detections", sum([len(each.scores) for each in found]))
        return found

    def kept(self, result: Result) -> Kept:
        return np.frombuffer(result.kept, np.float32).reshape(-1, self._kept_columns)
