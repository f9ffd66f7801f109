"""An export's task, as its metadata or the user states it, and whether its outputs fit that task."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple

from boxwright_client import contract
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.source_options import SourceOptions
from boxwright_tools.datasets.label_files import embedded_labels

FLAGS_HINT = "a model with keypoints needs --keypoints, and one with oriented boxes --oriented"
CLASSIFIER_FAMILY = "classifier"
# These two also name their tasks, and their answers when they are models by themselves.
TEXT_FAMILY: Final = "text"
EMBEDDING_FAMILY: Final = "embedding"
ALPHABET_KEY = "character"  # in the metadata of PaddleOCR's readers
RANKED_WIDTH = 6  # a box, a score and a class
_KEYPOINT_SHAPE = re.compile(r"\s*[\[(]\s*([1-9][0-9]{0,5})\s*,\s*([23])\s*[\])]\s*")


class ExportTask(NamedTuple):
    name: contract.Task = "detect"
    shape: tuple[int, ...] = ()  # of the values that follow each candidate's classes
    flag: str = ""  # the flag that stated the task, or empty if the metadata did

    @property
    def width(self) -> int:
        return math.prod(self.shape) if self.shape else 0


_ORIENTED = ExportTask("oriented", (1,))  # the angle


def stated_task(metadata: Mapping[str, str], options: SourceOptions) -> ExportTask:
    """The task that the flags or else the metadata state. Flags win, so that they can correct metadata."""
    if options.keypoints and options.oriented:
        raise BoxwrightError("a head has keypoints or oriented boxes: give one of --keypoints and --oriented")
    if options.oriented:
        return _ORIENTED._replace(flag="--oriented")
    if options.keypoints:
        return ExportTask("pose", options.keypoints, "--keypoints {}x{}".format(*options.keypoints))
    if options.family == CLASSIFIER_FAMILY:
        return ExportTask("classify", flag=f"--family {CLASSIFIER_FAMILY}")
    family = options.family or metadata.get("boxwright.family")
    if family == TEXT_FAMILY or (not family and (options.alphabet or ALPHABET_KEY in metadata)):
        return ExportTask(TEXT_FAMILY)
    if family == EMBEDDING_FAMILY:
        return ExportTask(EMBEDDING_FAMILY)
    task = metadata.get("task")
    if task == "pose":
        return ExportTask("pose", _keypoint_shape(metadata.get("kpt_shape")))
    if task == "obb":
        return _ORIENTED
    if task == "classify" or metadata.get("boxwright.family") == CLASSIFIER_FAMILY:
        return ExportTask("classify")
    return ExportTask()


def contradiction(
    task: ExportTask, metadata: Mapping[str, str], shapes: Sequence[tuple[int, ...]]
) -> str | None:
    """If the outputs do not fit the stated task, a sentence that says which output was expected."""
    if task.name == "detect" and metadata.get("task") not in ("detect", "segment"):
        return None
    metadata = {} if task.flag else metadata
    classes = len(embedded_labels(metadata) or ())
    if task.name == "classify":
        expected = _missing_scores(classes, shapes)
    else:
        expected = _missing_head(task, metadata, classes, shapes)
    said = [f"{key} {metadata[key]:.40}" for key in ("task", "kpt_shape", "end2end") if key in metadata]
    said += [f"{classes} class {'name' if classes == 1 else 'names'}"] * bool(classes)
    statement = task.flag or f"its metadata ({', '.join(said)})"
    return f"{statement} means an output {expected}" if expected else None


def _missing_scores(classes: int, shapes: Sequence[tuple[int, ...]]) -> str:
    """A classifier may have several heads, each with an output."""
    fits = all(are_class_scores([shape]) for shape in shapes) and classes in (
        0,
        sum(shape[1] for shape in shapes),
    )
    return "" if fits else f"[B,{classes or 'classes'}]"


def are_class_scores(shapes: Sequence[tuple[int, ...]]) -> bool:
    """Whether the only output is [B,C]. Some classifiers give [B,C,1,1], which counts too."""
    return len(shapes) == 1 and len(shapes[0]) > 1 and math.prod(shapes[0][2:]) == 1


def _missing_head(
    task: ExportTask, metadata: Mapping[str, str], classes: int, shapes: Sequence[tuple[int, ...]]
) -> str:
    masks = next((shape[1] for shape in shapes[1:] if len(shape) == 4), 0)
    if metadata.get("task") == "segment" and not masks:
        return "of prototypes, [B,M,h,w]"
    further = task.width or masks
    sides = shapes[0][1:] if len(shapes[0]) == 3 else ()
    is_ranked = sides[1:] == (RANKED_WIDTH + further,)
    is_raw = 4 + classes + further in sides if classes else bool(sides) and min(sides) > 4 + further
    ranked = f"[B,K,{RANKED_WIDTH + further}]"
    if metadata.get("end2end") == "True":
        return "" if is_ranked else ranked
    rows = 4 + classes + further if classes else f"{4 + further}+classes"
    return "" if is_raw or is_ranked else f"[B,{rows},A] or {ranked}"


def _keypoint_shape(text: str | None) -> tuple[int, int]:
    sides = _KEYPOINT_SHAPE.fullmatch(text or "")
    if sides is None:
        found = "no kpt_shape" if text is None else f"a kpt_shape of {text!r:.40}, not [points, 2 or 3]"
        raise BoxwrightError(f"the metadata says task pose, with {found}; give --keypoints, as in 17x3")
    return int(sides[1]), int(sides[2])
