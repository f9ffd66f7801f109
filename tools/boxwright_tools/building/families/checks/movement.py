"""Moves a picture to the right, and sees which way its boxes go. That needs no labels and no known object."""

import cv2
import numpy as np

from boxwright.manifest import Recipe
from boxwright_tools.building.families.checks.photo_runs import GraphRunner, PaddedPicture, ReadingError, Rows
from boxwright_tools.building.families.family import Correction

_FOLLOWED = 10
_PARTNERS = 50


def follows_picture(runner: GraphRunner, canvas: PaddedPicture, recipe: Recipe, dense: bool) -> bool:
    """Whether the best boxes moved with the picture. Raises if they clearly moved another way."""
    height, width = recipe.height, recipe.width
    # A convolutional network gives the same results if the shift is whole cells of its coarsest map.
    shift = max(32, min(height, width) // 256 * 64)
    if shift > width // 2 or height < 2:
        return False
    small = cv2.resize(canvas.pixels, (width // 2, height // 2), interpolation=cv2.INTER_AREA)
    start, top = (width // 2 - shift) // 2, height // 4
    runs = []
    for left in (start, start + shift):
        pixels = np.full((height, width, 3), recipe.pad, np.uint8)
        pixels[top : top + small.shape[0], left : left + small.shape[1]] = small
        rows = runner.candidates(PaddedPicture(pixels, (0, 0, width, height)))
        runs.append(np.nan_to_num(rows, posinf=0, neginf=0))
    before, after = runs
    followed, partners = _pairs(before, after)
    moves = after[partners, :2] - before[followed, :2]

    def mostly(x: float, y: float) -> bool:
        return 2 * int((np.abs(moves - (x, y)).max(axis=1) < shift / 6).sum()) > len(moves)

    # If the boxes are fractions with y first, the move was also scaled by the wrong side.
    if mostly(0, shift) or mostly(0, shift * height / width):
        raise ReadingError("the boxes move down when the picture moves right", Correction.Y_FIRST)
    if dense and mostly(0, 0) and (followed != partners).all():
        raise ReadingError(
            "when the picture moves, other cells find its objects but the boxes stay put, "
            "so the head is not decoded"
        )
    return mostly(shift, 0)


def _pairs(before: Rows, after: Rows) -> tuple[np.ndarray[tuple[int], np.dtype[np.intp]], ...]:
    """The best rows of `before`, and for each the row of `after` that is most like it in size and score."""
    followed, others = (
        np.argsort(-rows[:, 4], kind="stable")[:count]
        for rows, count in ((before, _FOLLOWED), (after, _PARTNERS))
    )
    followed = followed[before[followed, 4] > before[:, 4].max() / 10]
    first, second = (
        np.log(np.column_stack([rows[:, 2:4] - rows[:, :2], rows[:, 4]]).clip(1e-9))
        for rows in (before[followed], after[others])
    )
    unlike = np.abs(first[:, None] - second).sum(axis=2) + (before[followed, 5, None] != after[others, 5])
    return followed, others[unlike.argmin(axis=1)]
