"""Which plots an outcome has, and their files."""

import io
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from boxwright_client.errors import BoxwrightError
from boxwright_tools import outputs
from boxwright_tools.console import log
from boxwright_tools.datasets.image_files import UniqueNames
from boxwright_tools.evaluation.classifier import ClassifierOutcome
from boxwright_tools.evaluation.detector import DetectorOutcome
from boxwright_tools.evaluation.operating_points import Confusion, confusion_of, tally_images
from boxwright_tools.evaluation.plots import charts, mistakes
from boxwright_tools.evaluation.plots.charts import confusion_matrix
from boxwright_tools.evaluation.plots.fonts import lettering, open_font

_CURVES, _CLASS_CURVES = "precision-recall.png", "precision-recall-by-class.png"
_MATRIX = "confusion-matrix.png"
_WORST = tuple(f"worst-{rank:02}.jpg" for rank in range(1, 11))
_FILES = (_CURVES, _CLASS_CURVES, _MATRIX, *_WORST)
_Plots = Iterator[tuple[str, Figure]]


def plot_folders(folder: Path, models: Sequence[str]) -> dict[str, Path]:
    """Each of several models gets a folder within this one."""
    names = UniqueNames()
    return {model: folder / names.take(model) if len(models) > 1 else folder for model in models}


def prepare_plots(folder: Path, font: Path | None) -> None:
    """Raises if the plots could not be written. Call it before the evaluation."""
    if font is not None:
        open_font(font)
    outputs.check_folder(folder)
    for file in _FILES:
        outputs.check_writable(folder / file)


def write_plots(outcome: DetectorOutcome | ClassifierOutcome, folder: Path, font: Path | None = None) -> None:
    if picture := outputs.overwritten((folder / file for file in _FILES), outcome.paths):
        raise BoxwrightError(
            f"the plots would overwrite {picture}, which is in the dataset; choose another folder"
        )
    folders_and_files = (part for path in outcome.paths for part in path.parts[-2:])
    with lettering([*outcome.names.values(), *folders_and_files], font) as missing:
        names = {
            id_: f"#{id_} {name}" if missing & set(name) else name for id_, name in outcome.names.items()
        }
        if isinstance(outcome, DetectorOutcome):
            plots = _of_detector(outcome, names)
        else:
            plots = _of_classifier(outcome, names)
        drawn = {file: _encoded(figure, file) for file, figure in plots}
    for file, content in drawn.items():
        outputs.write_whole(folder / file, content)
    # Plots that an earlier run left would pass for this one's.
    for file in set(_FILES) - drawn.keys():
        (folder / file).unlink(missing_ok=True)
    log.print(f"plots are in {folder}")


def _encoded(figure: Figure, file: str) -> bytes:
    figure.savefig(encoded := io.BytesIO(), format=Path(file).suffix[1:], dpi=100, pil_kwargs={"quality": 90})
    return encoded.getvalue()


def _of_detector(outcome: DetectorOutcome, names: Mapping[int, str]) -> _Plots:
    yield _CURVES, charts.overall_curves(outcome)
    yield _CLASS_CURVES, charts.class_curves(outcome, names)
    score = outcome.best.score
    tallies = tally_images(outcome.main, score)
    yield _MATRIX, confusion_matrix(confusion_of(tallies), names, f"Objects, at a score above {score}")
    faults = Counter({image: len(each.missed) + len(each.false) for image, each in sorted(tallies.items())})
    value_range = outcome.model.value_range
    for file, (image, _) in zip(_WORST, (+faults).most_common(), strict=False):
        yield file, mistakes.marked_picture(outcome.paths[image], tallies[image], names, score, value_range)


def _of_classifier(outcome: ClassifierOutcome, names: Mapping[int, str]) -> _Plots:
    confusion: Confusion = Counter((each.truth, next(iter(each.ranked), None)) for each in outcome.verdicts)
    yield _MATRIX, confusion_matrix(confusion, names, "Images, by their top class")
    wrong = [each for each in outcome.verdicts if not each.is_right]
    for file, verdict in zip(_WORST, sorted(wrong, key=lambda each: -each.score), strict=False):
        yield file, mistakes.misclassified_picture(verdict, names, outcome.model.value_range)
