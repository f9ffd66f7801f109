"""Classifiers: a score for each class becomes a candidate whose box is the whole picture."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxwright.manifest import Answer
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.families.export import Export
from boxwright_tools.building.families.family import IMAGENET, Family, Match
from boxwright_tools.building.families.head import Head, HeadBuilder
from boxwright_tools.building.families.task import CLASSIFIER_FAMILY
from boxwright_tools.building.graphs.outputs import last_operators

# A box that reaches this far, in network pixels, covers the whole of any picture, however much is cropped.
_FAR = 1e12
WHOLE_PICTURE = (-_FAR, -_FAR, _FAR, _FAR)
_USUAL_CROP = 224 / 256
# In FP16 or quantised, probabilities may add up to this much more or less than 1.
_SUM_TOLERANCE = 0.05


def _match(export: Export) -> Match:
    """Always certain: this is asked only if the metadata or a flag says that the export is a classifier."""
    return Match(export.task.flag or f"its metadata, and scores {list(export.shapes[0])}", certain=True)


def are_probabilities(export: Export, output: str, scores: NDArray[Any]) -> bool:
    """Looks at the values as well as the last operator, because exporters may spell a softmax out.

    `scores` are a sample of the output, with its classes last.
    """
    adds_up = scores.shape[-1] > 1 and scores.min() >= 0 and (abs(scores.sum(-1) - 1) < _SUM_TOLERANCE).all()
    return bool(adds_up) or last_operators(export.model, output) in ({"Softmax"}, {"Sigmoid"})


def _probabilities(head: HeadBuilder, output: str, count: int) -> str:
    export, exact, multi_label = head.export, head.exact, head.options.multi_label
    scores = exact.reshape(output, 0, count)
    if multi_label and last_operators(export.model, output) == {"Softmax"}:
        raise BoxwrightError(f"--multi-label needs a score for each label, but {output} ends in a softmax")
    if are_probabilities(export, output, export.sample(output).ravel()):
        return scores
    return exact.op("Sigmoid", scores) if multi_label or count == 1 else exact.op("Softmax", scores, axis=1)


def _head(head: HeadBuilder) -> Head:
    export, exact = head.export, head.exact
    counts = {output: shape[1] for output, shape in zip(export.outputs, export.shapes, strict=True)}
    scores = exact.concat([_probabilities(head, *each) for each in counts.items()], axis=1)
    count = sum(counts.values())
    rows = np.array([[*WHOLE_PICTURE, 0, number] for number in range(count)], np.float32)
    in_their_column = exact.op("Pad", exact.reshape(scores, 0, count, 1), exact.integers(0, 0, 4, 0, 0, 1))
    return Head(exact.op("Add", in_their_column, rows), count, nms=False, answers=_answers(head, counts))


def _answers(head: HeadBuilder, counts: Mapping[str, int]) -> tuple[Answer, ...]:
    """A head is named for its output, or else numbered. A plain classifier needs none."""
    if len(counts) == 1 and not head.options.multi_label:
        return ()
    names = [re.sub(r"\W+", "_", output, flags=re.ASCII).strip("_") for output in counts]
    if len(set(filter(None, names))) < len(names):
        names = [str(number) for number in range(1, len(names) + 1)]
    return tuple(
        Answer(name=name, kind="labels" if head.options.multi_label else "class", size=count)
        for name, count in zip(names, counts.values(), strict=True)
    )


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
