"""Classifiers: a score for each class becomes a candidate whose box is the whole picture."""

from collections.abc import Mapping

import numpy as np

from boxwright_tools.building.families.export import Export
from boxwright_tools.building.families.family import IMAGENET, Family, Match
from boxwright_tools.building.families.head import Head, HeadBuilder
from boxwright_tools.building.families.task import CLASSIFIER_FAMILY
from boxwright_tools.building.graphs.outputs import last_operators

# A box that reaches this far, in network pixels, covers the whole of any picture, however much is cropped.
_FAR = 1e12
_USUAL_CROP = 224 / 256
# In FP16 or quantised, probabilities may add up to this much more or less than 1.
_SUM_TOLERANCE = 0.05


def _match(export: Export) -> Match:
    """Always certain: this is asked only if the metadata or a flag says that the export is a classifier."""
    return Match(export.task.flag or f"its metadata, and scores {list(export.shapes[0])}", certain=True)


def _gives_probabilities(export: Export) -> bool:
    """Looks at the values as well as the last operator, because exporters may spell a softmax out."""
    scores = export.sample(export.outputs[0])
    adds_up = scores.size > 1 and scores.min() >= 0 and abs(scores.sum() - 1) < _SUM_TOLERANCE
    return bool(adds_up) or last_operators(export.model) in ({"Softmax"}, {"Sigmoid"})


def _head(head: HeadBuilder) -> Head:
    export, exact = head.export, head.exact
    count = export.shapes[0][1]
    scores = exact.reshape(export.outputs[0], 0, count)
    if not _gives_probabilities(export):
        scores = exact.op("Softmax", scores, axis=1) if count > 1 else exact.op("Sigmoid", scores)
    rows = np.array([[-_FAR, -_FAR, _FAR, _FAR, 0, number] for number in range(count)], np.float32)
    in_their_column = exact.op("Pad", exact.reshape(scores, 0, count, 1), exact.integers(0, 0, 4, 0, 0, 1))
    return Head(exact.op("Add", in_their_column, rows), count, nms=False)


def _recipe_changes(export: Export) -> Mapping[str, object]:
    """Ultralytics' recipe for its own exports, and otherwise torchvision's. Both crop only to a square."""
    height, width = export.size
    changes: dict[str, object] = {"resize": "cover" if height == width else "stretch"}
    if export.metadata.get("task") == "classify":
        return changes | {"short_side": max(height, width)}
    return changes | IMAGENET | {"short_side": round(max(height, width) / _USUAL_CROP)}


CLASSIFIER = Family(
    CLASSIFIER_FAMILY,
    _match,
    _head,
    {"interpolation": "antialiased", "rounding": "down", "placement": "centre_half_even"},
    _recipe_changes,
    size=(224, 224),
    caution="The file states no recipe, so this is torchvision's for ImageNet. If the model was trained "
    "otherwise, see --resize, --short-side, --interpolation, --mean and --std.",
)
