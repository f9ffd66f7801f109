"""Matches the names of class folders to a classifier's labels. A doubtful name is refused, never guessed."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from importlib.resources import files

from boxwright_client.errors import BoxwrightError
from boxwright_tools.datasets.coco import name_some
from boxwright_tools.evaluation.categories import plain_name

_SYNSET = re.compile(r"n\d{8}(?!\d)")
_IMAGENET_CLASSES = 1000
# Words that every list of ImageNet's names has at these places.
_IMAGENET_LANDMARKS = {0: "tench", 1: "goldfish", 281: "tabby", 500: "cliff", 954: "banana", 999: "toilet"}


def match_folders(names: Iterable[str], labels: Sequence[str], allow_unknown: bool = False) -> dict[str, int]:
    """The class id of each name: by the label itself, its plain spelling, a synonym in it, or its synset."""
    exact = _index(labels, lambda label: [label])
    plain = _index(labels, lambda label: [plain_name(label)])
    # ImageNet's labels are often lists, such as "tench, Tinca tinca".
    first_synonym = _index(labels, lambda label: [plain_name(label.split(",")[0])])
    any_synonym = _index(labels, lambda label: map(plain_name, label.split(",")))
    synsets = _imagenet_synsets(labels) or _index(labels, _SYNSET.findall)
    class_ids, unknown = {}, []
    for name in names:
        key, synset = plain_name(name), _SYNSET.match(name)
        found = exact.get(name) or (synset and synsets.get(synset[0]))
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
    """Empty unless the labels are ImageNet-1k's in their usual order. TensorFlow puts a background first."""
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
