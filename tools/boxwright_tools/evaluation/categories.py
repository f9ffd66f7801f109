"""Matches a model's labels to a dataset's categories, by name."""

import unicodedata
from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec

from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log
from boxwright_tools.datasets.coco import Annotations, name_some

# Darknet's and Pascal VOC's names for COCO classes, as `plain_name` writes them.
_SYNONYMS = {
    "aeroplane": "airplane",
    "doughnut": "donut",
    "hairdryer": "hairdrier",
    "mobilephone": "cellphone",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "television": "tv",
    "tvmonitor": "tv",
}


class Matching(NamedTuple):
    category_ids: dict[int, int]  # by class id
    unmatched_labels: list[str]  # their detections are left out
    unmatched_categories: list[str]  # annotated, but unknown to the model: they score 0

    def reported(self) -> "Matching":
        if self.unmatched_labels:
            log.print(f"labels that are no category, and are left out: {name_some(self.unmatched_labels)}")
        if self.unmatched_categories:
            log.print(f"categories that are no label, and score 0: {name_some(self.unmatched_categories)}")
        return self


def match_categories(labels: Sequence[str], annotations: Annotations) -> Matching:
    """Names that are equal match first; then case, spacing, punctuation and usual synonyms are set aside."""
    annotated = {instance.category_id for instance in annotations.annotations}
    # Where two categories share a name, as in Roboflow's exports, the one in use comes last and wins.
    categories = sorted(annotations.categories, key=lambda category: category.id in annotated)
    by_name = {category.name: category.id for category in categories}
    by_plain_name = {plain_name(category.name): category.id for category in categories}
    matches = [by_name.get(label, by_plain_name.get(plain_name(label))) for label in labels]
    category_ids = {class_id: match for class_id, match in enumerate(matches) if match is not None}
    missed = annotated.difference(matches)
    if not category_ids or (annotated and missed == annotated):
        names = [category.name for category in annotations.categories]
        raise BoxwrightError(
            f"no label of the model ({name_some(labels)}) is an annotated category ({name_some(names)}); "
            "build it with --labels that match"
        )
    return Matching(
        category_ids,
        list(dict.fromkeys(label for label, match in zip(labels, matches, strict=True) if match is None)),
        [category.name for category in categories if category.id in missed],
    )


def match_and_report(labels: Sequence[str], annotations: Annotations) -> Matching:
    return match_categories(labels, annotations).reported()


def only_categories(annotations: Annotations, ids: Collection[int]) -> Annotations:
    return msgspec.structs.replace(
        annotations,
        categories=[category for category in annotations.categories if category.id in ids],
        annotations=[instance for instance in annotations.annotations if instance.category_id in ids],
    )


def plain_name(name: str) -> str:
    # macOS stores an accent apart from its letter.
    folded = unicodedata.normalize("NFKC", name).casefold()
    plain = "".join(folded.replace("_", " ").replace("-", " ").split())
    return _SYNONYMS.get(plain, plain)
