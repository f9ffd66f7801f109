"""Inputs that both the CPU references and the kernels are tried on."""

import numpy as np

from boxwright.geometry import place
from boxwright.manifest import COEFFICIENTS, MASK_PLANES, PROTOTYPES, Recipe

MASK_KINDS = ("prototypes", "canvas", "box", "padded_box", "whole_box")
MASK_RECIPE = Recipe(height=64, width=96)


def random_candidates(seed, count, classes=3, side=100):
    """Crowded boxes on whole pixels with few distinct scores, so that ties and exact IoUs are common."""
    random = np.random.default_rng(seed)
    corners = random.integers(0, side, (count, 2))
    sizes = random.integers(0, side // 2, (count, 2))
    scores = random.integers(0, 21, (count, 1)) / 20
    return np.hstack([corners, corners + sizes, scores, random.integers(0, classes, (count, 1))]).astype(
        np.float32
    )


def mask_case(kind, seed, size, count=6):
    """One image's mask tensors, its kept rows and its placement. The first boxes are the awkward ones."""
    random = np.random.default_rng(seed)
    placement = place(MASK_RECIPE, *size)
    left, top, right, bottom = placement.window
    corners = np.sort(random.uniform((left, top), (right, bottom), (count, 2, 2)), axis=1).reshape(count, 4)
    pixel = placement.width / placement.source_width
    corners[:4] = [
        (left - 5, top - 5, right + 5, bottom + 5),
        (left, top, left + pixel, top + pixel),
        (right - 9, top, right, bottom),
        (left + 3, top + 3, left + 3, top + 3),
    ]
    kept = np.column_stack([corners, np.ones(count), np.zeros(count), random.permutation(count)]).astype(
        np.float32
    )
    if kind == "prototypes":
        # Small whole numbers add up exactly in any order.
        tensors = {
            PROTOTYPES: random.integers(-3, 5, (4, 16, 24)),
            COEFFICIENTS: random.integers(-1, 3, (count, 4)),
        }
    else:
        tensors = {
            MASK_PLANES: random.uniform(0.2, 1, (count, *((64, 96) if kind == "canvas" else (14, 14))))
        }
    return {name: values.astype(np.float32) for name, values in tensors.items()}, kept, placement
