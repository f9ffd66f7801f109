"""Turns the runner's results into a request's output tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxwright.answers import kept_columns
from boxwright.manifest import Detector
from boxwright.pipeline.source_pixels import Found, RowReader
from boxwright.runner.messages import Result
from boxwright.usage import Usage
from boxwright.workspace import Kept
from boxwright_client import contract


class ResultReader:
    def __init__(self, detector: Detector, usage: Usage) -> None:
        self._rows, self._kept_columns = RowReader(detector), kept_columns(detector)
        self._usage = usage

    def found(self, results: Sequence[Result]) -> list[Found]:
        found = [
            self._rows.found(self.kept(each), each.placement, each.masks, each.cut_short) for each in results
        ]
        self._usage.count("detections", sum([len(each.scores) for each in found]))
        return found

    def kept(self, result: Result) -> Kept:
        return np.frombuffer(result.kept, np.float32).reshape(-1, self._kept_columns)


def all_outputs(results: Sequence[Found]) -> dict[str, NDArray[Any]]:
    tensors = box_outputs(results) | size_output([found.image_size for found in results])
    masks = [found.masks for found in results if found.masks is not None]
    return tensors | mask_output(masks, any(found.cut_short for found in results)) if masks else tensors


def pad_rows(parts: Sequence[NDArray[Any]], spare_row: bool = False) -> NDArray[Any]:
    """Stack arrays of different lengths, filling up to the longest, or to one row more."""
    if len(parts) == 1 and not spare_row:
        return parts[0][None]
    rows = max(map(len, parts)) + spare_row
    filler = b"" if parts[0].dtype == object else 0
    padded = np.full((len(parts), rows, *parts[0].shape[1:]), filler, parts[0].dtype)
    for slot, part in enumerate(parts):
        padded[slot, : len(part)] = part
    return padded


def box_outputs(results: Sequence[Found]) -> dict[str, NDArray[Any]]:
    cut_short = [slot for slot, found in enumerate(results) if found.cut_short]
    spare = bool(cut_short)
    class_ids = pad_rows([found.class_ids for found in results], spare)
    for slot in cut_short:
        class_ids[slot, len(results[slot].scores)] = contract.CUT_SHORT
    return {
        contract.NUM_DETS: np.array([[len(found.scores)] for found in results], np.int32),
        contract.DET_BOXES: pad_rows([found.boxes for found in results], spare),
        contract.DET_SCORES: pad_rows([found.scores for found in results], spare),
        contract.DET_CLASSES: class_ids,
        **{name: pad_rows([found.fields[name] for found in results], spare) for name in results[0].fields},
    }


def size_output(sizes: Sequence[tuple[int, int]]) -> dict[str, NDArray[Any]]:
    return {contract.IMAGE_SIZE: np.array(sizes, np.int32)}


def mask_output(masks: Sequence[list[bytes]], spare_row: bool) -> dict[str, NDArray[Any]]:
    return {contract.DET_MASKS: pad_rows([np.array(counts, object) for counts in masks], spare_row)}
