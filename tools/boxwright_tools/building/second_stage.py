"""The classifier that `--then` names, and the detector's classes that it is for."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from boxwright.manifest import Detector, Manifest
from boxwright_client import class_filter
from boxwright_client.errors import BoxwrightError
from boxwright_tools import repository
from boxwright_tools.building import sources
from boxwright_tools.building.source_options import SourceOptions
from boxwright_tools.building.sources import kinds
from boxwright_tools.console import log
from boxwright_tools.datasets.label_files import choose_labels
from boxwright_tools.repository import prepared_model
from boxwright_tools.repository.contents import list_versions
from boxwright_tools.repository.prepared_model import Prepared

_WITH_FLAGS = "A classifier that needs flags is built by itself first, and then named as --then REPO/NAME"


@dataclass(frozen=True)
class SecondStageOptions:
    source: str  # as for `build`, or the folder of a classifier in a repository
    classes: str | None = None  # labels of the detector, written as for the `classes` parameter
    labels: str | None = None  # a file with the classifier's class names

    def check(self, first: SourceOptions) -> None:
        """Refuses bad options early, because preparing the detector may take minutes."""
        if first.tensors:
            raise BoxwrightError("--then needs boxes to classify, and a --tensors model has none")
        self.wanted_labels()
        with _blaming("--then"):
            if not _is_built(self.source) and kinds.kind_of(self.source) in ("engine", "checkpoint"):
                raise BoxwrightError("a second stage is built from ONNX or from a Hugging Face or timm model")

    def wanted_labels(self) -> list[str] | None:
        if self.classes is None:
            return None
        with _blaming("--then-for"):
            scores = class_filter.parse_classes(self.classes)
            if any(score is not None for score in scores.values()):
                raise BoxwrightError("it takes labels alone; a request's --classes sets their thresholds")
        return list(scores)


def with_second_stage(detector: Prepared, options: SecondStageOptions, first: SourceOptions) -> Prepared:
    """`first` are the detector's options. The classifier shares only those about checks and value range."""
    class_ids = _class_ids(detector.manifest.detector, options.wanted_labels())
    log.print(f"The second stage, {options.source}:")
    checks = SourceOptions(
        trial_images=first.trial_images, skip_checks=first.skip_checks, value_range=first.value_range
    )
    with _blaming("--then", _WITH_FLAGS):
        classifier = _classifier(options, checks)
    model = classifier.manifest.model
    if not (isinstance(model, Detector) and model.classifies):
        found = f"its task is {model.task}" if isinstance(model, Detector) else "it was built with --tensors"
        raise BoxwrightError(f"--then takes a classifier, and {options.source} is none: {found}")
    return prepared_model.join_stages(detector, classifier, class_ids)


def _class_ids(detector: Detector, labels: list[str] | None) -> tuple[int, ...] | None:
    if detector.classifies:
        raise BoxwrightError(
            "the first model is a classifier, so --then has no boxes: name the detector first"
        )
    if labels is None:
        return None
    with _blaming("--then-for"):
        by_label = class_filter.class_ids(labels, detector.labels)
    return tuple(sorted(class_id for class_ids in by_label.values() for class_id in class_ids))


def _classifier(options: SecondStageOptions, checks: SourceOptions) -> Prepared:
    if not _is_built(options.source):
        return sources.prepare(options.source, replace(checks, labels=options.labels))
    folder = Path(options.source).absolute()
    built = repository.open_model(folder.parent, folder.name)
    return replace(built, manifest=_relabelled(built.manifest, options.labels)) if options.labels else built


def _relabelled(manifest: Manifest, file: str) -> Manifest:
    labels = choose_labels(file, None, len(manifest.detector.labels))
    return structs.replace(manifest, model=structs.replace(manifest.detector, labels=labels))


def _is_built(source: str) -> bool:
    folder = Path(source).absolute()
    return folder.is_dir() and bool(list_versions(folder.parent, folder.name))


@contextmanager
def _blaming(flag: str, advice: str = "") -> Iterator[None]:
    """Starts an error with `flag`. Adds `advice` if it suggests a flag, which would go to the detector."""
    try:
        yield
    except BoxwrightError as error:
        message = str(error).replace("--labels", "--then-labels")
        names_flag = advice and "--" in message.replace("--then-labels", "")
        raise BoxwrightError(f"{flag}: {message}" + (f". {advice}" if names_flag else "")) from error
