"""Matches a model's labels, by name, to a dataset's categories or class folders."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from importlib.resources import files
from typing import NamedTuple

import msgspec

from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log
from boxwright_tools.datasets.coco import Annotations, name_some
from boxwright_tools.datasets.image_files import folder_names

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
_SYNSET = re.compile(r"n\d{8}(?!\d)")
_IMAGENET_CLASSES = 1000
# Words that every list of ImageNet's names has at these places.
_IMAGENET_LANDMARKS = {0: "tench", 1: "goldfish", 281: "tabby", 500: "cliff", 954: "banana", 999: "toilet"}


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


def match_folders(names: Iterable[str], labels: Sequence[str], allow_unknown: bool = False) -> dict[str, int]:
    """The class id of each folder, by its label, a synonym or a synset. A doubtful name is refused."""
    exact = _index(labels, lambda label: [label])
    plain = _index(labels, lambda label: [plain_name(label)])
    # ImageNet's labels are often lists, such as "tench, Tinca tinca".
    first_synonym = _index(labels, lambda label: [plain_name(label.split(",")[0])])
    any_synonym = _index(labels, lambda label: map(plain_name, label.split(",")))
    synsets = _imagenet_synsets(labels) or _index(labels, _SYNSET.findall)
    # The names that `detect --save` gives, where a label cannot be a folder's.
    saved = {name: [id_] for id_, name in enumerate(folder_names(tuple(labels))) if name != labels[id_]}
    class_ids, unknown = {}, []
    for name in names:
        key, synset = plain_name(name), _SYNSET.match(name)
        found = exact.get(name) or saved.get(name) or (synset and synsets.get(synset[0]))
        found = found or sorted({*plain.get(key, []), *first_synonym.get(key, [])}) or any_synonym.get(key)
        if not found:
            unknown.append(name)
        elif len(found) > 1:
            classes = " or ".join(f"{class_id} ({labels[class_id]})" for class_id in found[:4])
            raise BoxwrightError(
                f"the folder {name!r} could be class {classes}; name it after one label in full or by its "
                "ImageNet id, or build with --labels that differ"
            )
        else:
            class_ids[name] = found[0]
    if unknown and not (allow_unknown and class_ids):
        raise BoxwrightError(
            f"these folders are named after no label of the model: {name_some(unknown)}. "
            f"Its labels are {name_some(labels)}. {_advice(unknown)}"
        )
    return class_ids


def _index(labels: Sequence[str], keys: Callable[[str], Iterable[str]]) -> dict[str, list[int]]:
    class_ids = defaultdict(list)
    for class_id, label in enumerate(labels):
        for key in set(keys(label)):
            class_ids[key].append(class_id)
    return class_ids


def _imagenet_synsets(labels: Sequence[str]) -> dict[str, list[int]]:
    """The class id of each synset, if the labels are ImageNet-1k's, perhaps after a background class."""
    first = len(labels) - _IMAGENET_CLASSES
    if first not in (0, 1) or any(
        word not in labels[first + place].casefold() for place, word in _IMAGENET_LANDMARKS.items()
    ):
        return {}
    synsets = files(__package__).joinpath("imagenet_synsets.txt").read_text().split()
    return {synset: [class_id] for class_id, synset in enumerate(synsets, first)}


def _advice(unknown: Sequence[str]) -> str:
    if all(map(_SYNSET.match, unknown)):
        return "Synset ids are known only for a model with ImageNet's 1,000 classes in their usual order"
    if all(name.isdigit() for name in unknown):
        return (
            "A number is not taken for a class id, since datasets count from 0 or 1, and in their own order"
        )
    return "Rename them, build with --labels that match, or choose the classes to score with --classes"
