"""What a picture or frame gave, and its forms as text: a summary line, JSON lines or COCO results."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import orjson

from boxwright_client import Detections
from boxwright_client.class_filter import format_classes
from boxwright_client.contract import Parameters
from boxwright_client.errors import InvalidInputError
from boxwright_tools.console import printable
from boxwright_tools.detecting.inputs import InputSource

_TOP_CLASSES = 5
_PLAIN_TEXT = re.compile(r"[\w ./()-]*", re.ASCII)


class PictureResult(NamedTuple):
    source: InputSource
    found: Detections
    frame: int | None = None
    time: float = 0.0  # of a frame, in seconds from the first


def summary_line(result: PictureResult) -> str:
    where = result.source.name if result.frame is None else f"{result.source.name} frame {result.frame}"
    capped = "; capped, so there may be more" * result.found.capped
    return printable(f"{where}: {_in_words(result.found) or 'nothing found'}{capped}")


def counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {quoted(label)}" for label, count in Counter(counts).most_common())


def quoted(label: str) -> str:
    """As `--classes` takes it, if it holds a comma."""
    return format_classes([label]) if "," in label else label


def _in_words(found: Detections) -> str:
    if found.from_classifier:
        best = found.whole_picture_captions()[:_TOP_CLASSES]
        return ", ".join(f"{quoted(label)} {score:.2f}" for label, score in best)
    if not found.stages:
        return counted(Counter(found.labels))
    pairs = [(label, words) for row, label in enumerate(found.labels) for words, _ in found.captions(row)]
    phrases = []
    for label, count in Counter(found.labels).most_common():
        kinds = Counter(words for own, words in pairs if own == label)
        phrases.append(counted({label: count}) + f" ({counted(kinds)})" * bool(kinds))
    return ", ".join(phrases)


def json_line(result: PictureResult) -> str:
    frame = {} if result.frame is None else {"frame": result.frame, "time": result.time}
    return json_record(result.source.name, result.found, **frame)


def json_record(source: str, found: Detections, **place: float) -> str:
    """One picture's object, which `boxwright web` answers with too. `place` says where a frame is."""
    height, width = found.image_size
    capped = {"capped": True} if found.capped else {}
    heading = json.dumps({"source": source, **place, "width": width, "height": height, **capped})
    return f'{heading[:-1]}, "detections": {_json_objects(found)}}}'


def _json_objects(found: Detections) -> str:
    """Spaced and escaped as by `json`, which takes four times as long as `orjson` over numbers."""
    if found.masks is None and not found.stages and _PLAIN_TEXT.fullmatch("".join(found.labels)):
        return orjson.dumps(found.to_dicts()).replace(b",", b", ").replace(b":", b": ").decode()
    return json.dumps(found.to_dicts())


class CocoIds:
    """Image and category ids: an annotations file's or, without one, file names and class ids."""

    def __init__(self, annotations_file: Path | None, labels: Sequence[str]) -> None:
        self._annotations_file = annotations_file
        self._images: dict[str, int | str] = {}
        self.categories: dict[int, int] | None = None
        if annotations_file is not None:
            from boxwright_tools import evaluation

            annotations = evaluation.read_annotations(annotations_file)
            self._images = {image.path.as_posix(): image.id for image in annotations.images}
            self.categories = evaluation.match_and_report(labels, annotations).category_ids

    def image(self, result: PictureResult) -> int | str:
        if self._annotations_file is None:
            return result.source.name if result.frame is None else f"{result.source.name}#{result.frame}"
        parts = result.source.path.absolute().parts
        for start in range(len(parts)):
            if (tail := Path(*parts[start:]).as_posix()) in self._images:
                return self._images[tail]
        raise InvalidInputError(f"it is not among the images of {self._annotations_file}")


class ResultFormat(NamedTuple):
    """How a run's results become text. It is apart from the writing, so that other processes can do it."""

    prints_json: bool
    records_lines: bool = False
    coco_ids: CocoIds | None = None
    prints_words: bool = True  # unless it prints JSON

    @property
    def has_text(self) -> bool:
        return self.prints_json or self.prints_words or self.records_lines or self.coco_ids is not None

    def texts(self, result: PictureResult) -> tuple[str, str]:
        """For stdout, and for the file of `-o`."""
        line = json_line(result) + "\n" if self.prints_json or self.records_lines else ""
        printed = line if self.prints_json else summary_line(result) + "\n" if self.prints_words else ""
        if self.coco_ids is None:
            return printed, line if self.records_lines else ""
        rows = result.found.to_coco(self.coco_ids.image(result), self.coco_ids.categories)
        return printed, "".join(f",\n{json.dumps(row)}" for row in rows)


class RunSettings(NamedTuple):
    model: str
    parameters: Parameters
    masks: bool
    result_format: ResultFormat
    draws: bool
    font: Path | None
    processes: int | None
    blurred: frozenset[int]  # class ids. With any, pictures are blurred in place of being drawn on
