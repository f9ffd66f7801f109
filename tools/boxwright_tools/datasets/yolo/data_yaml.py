"""What a `data.yaml` says: the class names, the splits, and the shape of any keypoints."""

import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import yaml

from boxwright_client.errors import BoxwrightError
from boxwright_tools.datasets.label_files import labels_in, read_text

_NULLS = ("", "~", "null", "Null", "NULL")


class _DataYamlFields(msgspec.Struct):
    names: list[Any] | dict[str, Any]
    nc: int | None = None
    path: str = "."
    task: str | None = None
    kpt_shape: (
        tuple[Annotated[int, msgspec.Meta(ge=1, le=10_000)], Annotated[int, msgspec.Meta(ge=2, le=3)]] | None
    ) = None
    kpt_oks_sigmas: list[float] | None = None
    kpt_names: dict[str, list[str]] | list[str] = []


# Keys whose text or list is not a split.
_SETTINGS = {"channels", "download", "flip_idx", *_DataYamlFields.__struct_fields__}


class DataYaml(NamedTuple):
    file: Path
    names: tuple[str, ...]
    root: str  # as written under `path`
    splits: dict[str, list[str]]  # each one's folders, lists of pictures, or pictures
    keypoint_shape: tuple[int, int] | None  # points, and numbers for each
    sigmas: list[float] | None
    task: str | None
    keypoint_names: list[list[str] | None]  # by class id


class _Loader(yaml.BaseLoader):
    """Keeps everything as text, so that a class called "no" or "007" stays so."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        counts = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        if repeated := [key for key, count in counts.items() if count > 1]:
            # PyYAML would keep the last without a word.
            raise ValueError(f"it gives {repeated[0]!r} twice")
        return super().construct_mapping(node, deep)


def read_data_yaml(path: Path) -> DataYaml:
    """`path` is the file or its folder. Its `download` script is never run."""
    file = path / "data.yaml" if path.is_dir() else path
    if file.suffix.lower() == ".json":
        raise BoxwrightError(f"{file} is not a data.yaml; a COCO file goes with --images and --annotations")
    try:
        document = yaml.load(_without_tabs(read_text(file)), _Loader)
        if not isinstance(document, dict):
            raise ValueError("it has no lines such as 'val: images/val' and 'names: [cat, dog]'")
        given = {key: value for key, value in document.items() if value not in _NULLS}
        if not isinstance(given.get("names"), list | dict):
            raise ValueError("it needs 'names', as a list such as [cat, dog], or with lines such as '0: cat'")
        settings = msgspec.convert(given, _DataYamlFields, strict=False)
        names = labels_in(settings.names)
        if settings.nc not in (None, len(names)):
            raise ValueError(f"nc is {settings.nc}, but it has {len(names)} names")
    except (ValueError, RecursionError, yaml.YAMLError, msgspec.ValidationError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "in").split())
        raise BoxwrightError(f"cannot read {file} as a YOLO dataset's data.yaml: {cause}") from error
    entries = {key: [value] if isinstance(value, str) else value for key, value in given.items()}
    splits = {
        key: value
        for key, value in entries.items()
        if key not in _SETTINGS and isinstance(value, list) and all(isinstance(each, str) for each in value)
    }
    named = settings.kpt_names
    keypoint_names = [
        named.get(str(class_id), named.get(name)) if isinstance(named, dict) else named
        for class_id, name in enumerate(names)
    ]
    shape, sigmas = settings.kpt_shape, settings.kpt_oks_sigmas
    return DataYaml(file, names, settings.path, splits, shape, sigmas, settings.task, keypoint_names)


def _without_tabs(text: str) -> str:
    """Replaces tabs, which YAML forbids. They stay if other lines use spaces, since that is ambiguous."""
    is_mixed = all(re.search(rf"^{indent}[ \t]*[^\s#]", text, re.MULTILINE) for indent in "\t ")
    return text if is_mixed else text.replace("\t", "  ")
