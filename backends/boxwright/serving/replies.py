"""Lays out requests' results as output tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxwright.hub.relay import Relay
from boxwright.pipeline import Found, Pipeline
from boxwright.refusal import RefusalError
from boxwright.serving.intake import Intake
from boxwright.serving.jobs import Reply, Tally
from boxwright_client import contract


def fused_replies(intake: Intake, runner: Pipeline | Relay, tally: Tally) -> list[Reply]:
    """Run a batch, and give each of its requests the whole model's outputs."""
    outcomes: list[Found | RefusalError] = []
    if intake.pictures:
        outcomes = runner.run_batch(intake.pictures, intake.thresholds, intake.want_masks).found()
        tally.batch_sizes.append(len(outcomes))

    replies: list[Reply] = []
    for results in intake.by_job(outcomes):
        if isinstance(results, RefusalError):
            replies.append(results)
            continue
        tally.detections += sum(len(found.scores) for found in results)
        replies.append(all_outputs(results))
    return replies


def all_outputs(results: Sequence[Found]) -> dict[str, NDArray[Any]]:
    tensors = box_outputs(results) | size_output([found.image_size for found in results])
    masks = [found.masks for found in results if found.masks is not None]
    return tensors | mask_output(masks) if masks else tensors


def pad_rows(parts: Sequence[NDArray[Any]], filler: object = 0) -> NDArray[Any]:
    """Stack arrays of different lengths, filling up to the longest."""
    if len(parts) == 1:
        return parts[0][None]
    padded = np.full((len(parts), max(map(len, parts)), *parts[0].shape[1:]), filler, parts[0].dtype)
    for slot, part in enumerate(parts):
        padded[slot, : len(part)] = part
    return padded


def box_outputs(results: Sequence[Found]) -> dict[str, NDArray[Any]]:
    return {
        contract.NUM_DETS: np.array([[len(found.scores)] for found in results], np.int32),
        contract.DET_BOXES: pad_rows([found.boxes for found in results]),
        contract.DET_SCORES: pad_rows([found.scores for found in results]),
        contract.DET_CLASSES: pad_rows([found.class_ids for found in results]),
    }


def size_output(sizes: Sequence[tuple[int, int]]) -> dict[str, NDArray[Any]]:
    return {contract.IMAGE_SIZE: np.array(sizes, np.int32)}


def mask_output(masks: Sequence[list[bytes]]) -> dict[str, NDArray[Any]]:
    return {contract.DET_MASKS: pad_rows([np.array(counts, object) for counts in masks], b"")}
