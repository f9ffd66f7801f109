"""Class names: from a labels file, from an export's metadata, or COCO's."""

import ast
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from boxwright_client.errors import BoxwrightError

COCO = tuple(
    """person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,stop sign,
    parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,backpack,umbrella,handbag,
    tie,suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,
    tennis racket,bottle,wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,
    hot dog,pizza,donut,cake,chair,couch,potted plant,bed,dining table,toilet,tv,laptop,mouse,remote,
    keyboard,cell phone,microwave,oven,toaster,sink,refrigerator,book,clock,vase,scissors,teddy bear,
    hair drier,toothbrush""".replace("\n    ", "").split(",")
)
_COCO_ID_COUNT = 91
_UNUSED_COCO_IDS = (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
_UNUSED = "N/A"
# Where Ultralytics, PaddleDetection, Hugging Face and MMDetection keep the names.
_KEYS = ("names", "label_list", "id2label", "classes", "labels")


def choose_labels(
    option: str | None, embedded: Sequence[str] | None, count: int | None, hint: str = ""
) -> tuple[str, ...]:
    """The labels that `--labels` names, else the model's own. `count` is None if the model does not tell.

    `hint` ends the error for too few labels.
    """
    if option is not None and option.lower() == "coco":
        labels, origin = _coco(count), "COCO"
    elif option is not None:
        labels, origin = read_labels(Path(option), count), option
    elif embedded:
        labels, origin = tuple(embedded), "the model's metadata"
    else:
        raise BoxwrightError("the model does not name its classes; give --labels FILE, or --labels coco")
    if count is not None and len(labels) != count:
        raise BoxwrightError(
            f"{origin} has {len(labels)} labels, but the model has {count} classes; see --labels and --family"
            + f"; {hint}" * (bool(hint) and len(labels) < count)
        )
    return labels


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BoxwrightError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def read_labels(path: Path, count: int | None = None) -> tuple[str, ...]:
    """Read text with one name a line, JSON, YAML or a COCO annotation file.

    A COCO file's categories are taken in order of id, unless `count` shows that the model predicts the ids.
    Roboflow's heading is left out, unless `count` has room for it.
    """
    suffix = path.suffix.lower()
    text = read_text(path)
    try:
        if suffix == ".json":
            return labels_in(json.loads(text), count)
        if suffix in (".yaml", ".yml"):
            # This loader keeps everything as text, so that a class called "no" or "007" stays so.
            return labels_in(yaml.load(text, yaml.BaseLoader), count)
        return labels_in([line for line in text.splitlines() if line.strip()])
    except json.JSONDecodeError as error:
        raise BoxwrightError(f"{path} is not valid JSON: {error}") from error
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise BoxwrightError(f"cannot read labels from {path}: {' '.join(str(error).split())}") from error


def embedded_labels(metadata: Mapping[str, str]) -> tuple[str, ...] | None:
    """The `names` entry, which YOLO exporters write as a Python literal."""
    if "names" not in metadata:
        return None
    try:
        text = metadata["names"]
        return labels_in(json.loads(text) if text.startswith(('["', '{"')) else ast.literal_eval(text))
    except (ValueError, SyntaxError):
        return None


def labels_in(document: object, count: int | None = None) -> tuple[str, ...]:
    """The names in parsed JSON or YAML. Raises ValueError."""
    if isinstance(document, dict):
        if "categories" in document:
            return _categories(document["categories"], count)
        key = next((key for key in _KEYS if key in document), None)
        return labels_in(document[key]) if key else _numbered(document)
    if not isinstance(document, list | tuple) or not document:
        raise ValueError("it holds no list of names")
    return tuple(map(_name, document))


def by_id(names: Mapping[int, str]) -> tuple[str, ...]:
    """The names in order of id, with a filler for each id that is not used. Raises ValueError."""
    return tuple(_name(names.get(number, _UNUSED)) for number in range(max(names) + 1))


def has_roboflow_heading(categories: Sequence[Mapping[str, Any]]) -> bool:
    """Roboflow's category 0 is no class: it names the project, and is the others' supercategory."""
    above = {_category_id(entry): entry.get("supercategory") for entry in categories}
    names = [entry["name"] for entry in categories if _category_id(entry) == 0]
    is_top = above.pop(0, None) == "none"
    # A heading that was renamed is still the only one with nothing above it.
    return bool(names and above) and all(
        name in names or (is_top and name not in ("none", "", None)) for name in above.values()
    )


def _category_id(entry: Mapping[str, Any]) -> int:
    return int(str(entry["id"]).removesuffix(".0"))


def _name(entry: object) -> str:
    name = " ".join(str(entry).split())
    if not isinstance(entry, str | int) or not name or "\0" in name:
        raise ValueError(f"{entry!r:.60} is not a class name")
    return name


def _numbered(names: Mapping[object, object]) -> tuple[str, ...]:
    by_number = {str(key).strip(): name for key, name in names.items()}
    numbers = [str(number) for number in range(len(names))]
    if missing := [number for number in numbers if number not in by_number]:
        raise ValueError(f"it names no class {missing[0]}; number them from 0, or list them under 'names'")
    return labels_in([by_number[number] for number in numbers])


def _categories(categories: object, count: int | None) -> tuple[str, ...]:
    entries = categories if isinstance(categories, list) else []
    if not entries or not all(isinstance(entry, dict) and {"id", "name"} <= set(entry) for entry in entries):
        raise ValueError("each of its categories needs an id and a name")
    names = {_category_id(entry): _name(entry["name"]) for entry in entries}
    if len(names) < len(entries):
        raise ValueError("two of its categories have the same id")
    if count in (None, len(names) - 1) and has_roboflow_heading(entries):
        del names[0]
    return by_id(names) if count == max(names) + 1 else tuple(names[number] for number in sorted(names))


def _coco(count: int | None) -> tuple[str, ...]:
    if count == _COCO_ID_COUNT:
        names = iter(COCO)
        return tuple(_UNUSED if number in _UNUSED_COCO_IDS else next(names) for number in range(count))
    return ("background", *COCO) if count == len(COCO) + 1 else COCO
