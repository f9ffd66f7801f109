"""Results as text: a summary line, JSON lines, or a COCO results file."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from boxwright_client.detections import Detections
from boxwright_client.errors import InvalidInputError
from boxwright_tools.console import printable
from boxwright_tools.detecting.results import Result

Writer = Callable[[Result], None]


def summary_line(result: Result) -> str:
    where = (
        result.source.name if result.frame is None else f"{result.source.name} frame {result.frame.number}"
    )
    counts = Counter(result.found.labels).most_common()
    line = f"{where}: {', '.join(f'{count} {label}' for label, count in counts) or 'nothing found'}"
    return printable(line).replace("\n", "\\n")


def json_line(result: Result) -> str:
    frame = {} if result.frame is None else {"frame": result.frame.number}
    return json_record(result.source.name, result.found, **frame)


def json_record(source: str, found: Detections, **place: float) -> str:
    """One picture's object, which `boxwright web` answers with too. `place` says where a frame is."""
    height, width = found.image_size
    return json.dumps(
        {"source": source, **place, "width": width, "height": height, "detections": found.to_dicts()}
    )


@contextmanager
def json_lines_file(path: Path) -> Iterator[Writer]:
    with path.open("w", encoding="utf-8", buffering=1) as file:
        yield lambda result: print(json_line(result), file=file)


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

    def image(self, result: Result) -> int | str:
        if self._annotations_file is None:
            return (
                result.source.name if result.frame is None else f"{result.source.name}#{result.frame.number}"
            )
        parts = result.source.path.absolute().parts
        for start in range(len(parts)):
            if (tail := Path(*parts[start:]).as_posix()) in self._images:
                return self._images[tail]
        raise InvalidInputError(f"it is not among the images of {self._annotations_file}")


@contextmanager
def coco_file(path: Path, ids: CocoIds) -> Iterator[Writer]:
    """Written as results come, so that memory stays flat, and closed into valid JSON however the run ends."""
    separator = "\n"

    def write(result: Result) -> None:
        nonlocal separator
        for row in result.found.to_coco(ids.image(result), ids.categories):
            file.write(separator + json.dumps(row))
            separator = ",\n"

    with path.open("w", encoding="utf-8") as file:
        file.write("[")
        try:
            yield write
        finally:
            file.write("\n]\n")
