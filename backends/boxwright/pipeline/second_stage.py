"""Cuts kept boxes out of their pictures for a classifier, and adds its answers to their rows."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from boxwright.geometry import Placement, Rectangle, to_source
from boxwright.manifest import SecondStage
from boxwright.workspace import DecodedPicture, Kept, Region, Workspace

_SKIPPED = (-1, 0)


def with_second_classes(
    workspace: Workspace,
    pictures: Sequence[DecodedPicture],
    kept: Sequence[Kept],
    placements: Sequence[Placement],
) -> list[Kept]:
    """The boxes of all pictures share batches. Without a second stage, `kept` as it is."""
    stage = workspace.detector.second_stage
    if stage is None:
        return list(kept)
    regions: list[Region] = []
    is_wanted = []
    for picture, rows, placement in zip(pictures, kept, placements, strict=True):
        boxes = to_source(rows[:, :4], placement)
        is_wanted.append(_wanted(stage, boxes, rows[:, 5]))
        corners = (boxes[is_wanted[-1]].astype(float) + 0.5).astype(int)
        regions += [
            Region(picture, Rectangle(left, top, right - left, bottom - top))
            for left, top, right, bottom in corners.tolist()
        ]
    answers = np.full((sum(map(len, kept)), 2), _SKIPPED, np.float32)
    if regions:
        best = workspace.classify(regions)
        without_scores = {id(regions[at].picture) for at in np.flatnonzero(best[:, 1] == 0)}
        workspace.usage.count("non_finite_images", len(without_scores))
        answers[np.concatenate(is_wanted)] = np.where(best[:, 1:] > 0, best, _SKIPPED)
    shares = np.split(answers, np.cumsum([len(rows) for rows in kept])[:-1])
    return [np.hstack(parts) for parts in zip(kept, shares, strict=True)]


def _wanted(
    stage: SecondStage, boxes: NDArray[np.float32], classes: NDArray[np.float32]
) -> NDArray[np.bool_]:
    has_pixels = np.asarray((boxes[:, 2:] - boxes[:, :2] >= 1).all(axis=1))
    return has_pixels if stage.class_ids is None else has_pixels & np.isin(classes, stage.class_ids)
