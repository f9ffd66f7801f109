"""The stages that `--then` names: what each is made from, and which objects it looks at."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from boxwright.manifest import ChainStage, Detector, Manifest
from boxwright_client import class_filter, contract
from boxwright_client.errors import BoxwrightError
from boxwright_client.video.news import CameraEvent
from boxwright_tools import repository
from boxwright_tools.building import sources
from boxwright_tools.building.source_options import SourceOptions
from boxwright_tools.building.sources import kinds
from boxwright_tools.console import log
from boxwright_tools.datasets.label_files import choose_labels
from boxwright_tools.repository import prepared_model
from boxwright_tools.repository.contents import list_models, list_versions, require_model
from boxwright_tools.repository.prepared_model import Prepared

_WITH_FLAGS = "A stage that needs flags is built by itself first, and then named as --then REPO/NAME"
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,39}")
# An answer goes under its name into the JSON of an object, and of an event.
_TAKEN_NAMES = {
    *("class_id", "mask", "keypoints", "oriented_box", "parent"),
    *(*CameraEvent._fields, "event", "camera", "snapshot", "clip"),
}
# A detector's pass on each object costs as much as a picture does.
_MOST_TO_DETECT_IN = 100
# The larger batches that a stage gets, for an input of at most so many pixels.
_BATCH_FACTORS = ((256 * 256, 4), (384 * 384, 2))


@dataclass(frozen=True)
class StageOptions:
    source: str  # as for `build`, or the folder of a model in a repository
    targets: str | None = None  # labels and earlier stages' names, written as for the `classes` parameter
    labels: str | None = None  # a file with its class names
    name: str = contract.UNNAMED_STAGE
    most_objects: int | None = None

    @classmethod
    def parse(cls, text: str) -> "StageOptions":
        """From `[NAME=]SOURCE[@TARGET,...]`. A path that exists may itself hold either sign."""
        name, has_name, rest = text.partition("=")
        if not has_name or re.search("[/@]", name) or _source_end(text) is not None:
            name, rest = contract.UNNAMED_STAGE, text
        end = _source_end(rest) or len(rest.partition("@")[0])
        return cls(rest[:end], rest[end + 1 :] if end < len(rest) else None, name=name.strip())

    @property
    def flag(self) -> str:
        return "--then" if self.name == contract.UNNAMED_STAGE else f"--then {self.name}"

    def wanted(self) -> list[str]:
        if self.targets is None:
            return []
        with _blaming(self.flag):
            scores = class_filter.parse_classes(self.targets)
            if any(score is not None for score in scores.values()):
                raise BoxwrightError(
                    "its targets are labels alone; a request's --classes sets their thresholds"
                )
        return list(scores)


def check_stages(stages: Sequence[StageOptions], first: SourceOptions) -> None:
    """Refuses bad options early, because preparing the networks may take minutes."""
    if stages and first.tensors:
        raise BoxwrightError("--then needs boxes to look at, and a --tensors model has none")
    names = [stage.name for stage in stages]
    for stage in stages:
        if not _NAME.fullmatch(stage.name):
            raise BoxwrightError(
                f"--then: {stage.name!r:.60} cannot name a stage: use up to 40 ASCII letters, digits and "
                "underscores, with a letter first"
            )
        if names.count(stage.name) > 1:
            raise BoxwrightError(
                f"--then: two stages are named {stage.name!r}; give each its own name, as in NAME=SOURCE"
            )
        stage.wanted()
        with _blaming(stage.flag):
            if not stage.source:
                raise BoxwrightError("it names no source: write [NAME=]SOURCE[@TARGET,...]")
            _refuse_missing_model(Path(stage.source))
            if not _is_built(stage.source) and kinds.kind_of(stage.source) == "engine":
                raise BoxwrightError("a stage cannot be a ready engine: give its ONNX file")


def with_stages(chain: Prepared, stages: Sequence[StageOptions], first: SourceOptions) -> Prepared:
    """`first` are the detector's options. The stages share only those about checks and value range."""
    if stages and chain.manifest.detector.classifies:
        raise BoxwrightError(
            "the first model looks at whole pictures, so --then has no boxes: name the detector first"
        )
    checks = SourceOptions(
        trial_images=first.trial_images, skip_checks=first.skip_checks, value_range=first.value_range
    )
    for number, options in enumerate(stages):
        with _blaming(options.flag):
            not_yet = [each.name for each in stages[number:]]
            class_ids = _class_ids(chain.manifest.detector, options.wanted(), not_yet)
        log.print(f"The stage {options.name!r}, {options.source}:")
        with _blaming(options.flag, _WITH_FLAGS):
            network = _network(options, checks)
        if network.manifest.detector.prompting:
            raise BoxwrightError(f"{options.flag}: a model that reads text can only be the first of a chain")
        stage = _stage(options, network.manifest.detector, class_ids)
        if chain.manifest.detector.prompting and options.targets is not None:
            stage = structs.replace(stage, prompts=_prompts(chain.manifest.detector, options.wanted()))
        chain = prepared_model.join_stage(chain, stage, network)
        with _blaming(options.flag):
            _check_names(chain.manifest.detector)
    return chain


def _stage(options: StageOptions, model: Detector, class_ids: tuple[int, ...]) -> ChainStage:
    pixels = model.recipe.height * model.recipe.width
    usual_limit = contract.MOST_DETECTIONS if model.classifies else _MOST_TO_DETECT_IN
    return ChainStage(
        name=options.name,
        model=model,
        class_ids=class_ids,
        most_objects=options.most_objects or usual_limit,
        batch_factor=next((factor for most, factor in _BATCH_FACTORS if pixels <= most), 1),
        turns_upright=model.classifies,
    )


def _class_ids(chain: Detector, targets: Sequence[str], not_yet: Sequence[str]) -> tuple[int, ...]:
    """`not_yet` names the stage that has these targets, and those after it."""
    if not targets:
        return tuple(range(len(chain.labels)))
    labels, start = chain.served_labels, len(chain.labels)
    by_stage: dict[str, range] = {}
    for stage in chain.stages:
        count = 0 if stage.model.classifies else len(stage.model.labels)
        by_stage[stage.name], start = range(start, start + count), start + count
    class_ids: set[int] = set()
    for target in targets:
        if by_stage.get(target):
            class_ids.update(by_stage[target])
        elif target in by_stage and target not in labels:
            raise BoxwrightError(f"its target {target!r} finds no objects; only a detecting stage does")
        elif target in not_yet and target not in labels:
            which = "itself" if target == not_yet[0] else "a later stage"
            raise BoxwrightError(
                f"its target {target!r} is {which}, which makes a loop: a stage can follow only earlier ones"
            )
        elif target in labels or not chain.prompting:
            class_ids.update(class_filter.class_ids([target], labels)[target])
    return tuple(sorted(class_ids))


def _prompts(chain: Detector, targets: Sequence[str]) -> tuple[str, ...]:
    """Behind a model that reads text, a target that names no stage may be any request's prompt."""
    names = {stage.name for stage in chain.stages}
    return tuple(target for target in targets if target not in names or target in chain.labels)


def _check_names(chain: Detector) -> None:
    """Those of its last stage."""
    *earlier, stage = chain.stages
    others = {name for each in earlier for name in (each.name, *(answer.name for answer in each.answers))}
    for name in [answer.name for answer in stage.answers] or [stage.name]:
        if name in others:
            raise BoxwrightError(f"the name {name!r} clashes with that of an earlier stage's answer")
        if stage.answers and name in _TAKEN_NAMES:
            raise BoxwrightError(
                f"the name {name!r} clashes with a key of each object or event: choose another"
            )
    if not stage.answers and any(stage.name in each.labels for each in chain.detectors[:-1]):
        raise BoxwrightError(
            f"the name {stage.name!r} clashes with an earlier detector's label, so a target could mean either"
        )


def _network(options: StageOptions, checks: SourceOptions) -> Prepared:
    if not _is_built(options.source):
        return sources.prepare(options.source, replace(checks, labels=options.labels))
    folder = Path(options.source).absolute()
    built = repository.open_model(folder.parent, folder.name)
    model = built.manifest.model
    if not isinstance(model, Detector) or model.stages or built.plans:
        raise BoxwrightError(
            f"{options.source} is a chain, a ready engine or plain tensors, so it is no stage"
        )
    return replace(built, manifest=_relabelled(built.manifest, options.labels)) if options.labels else built


def _relabelled(manifest: Manifest, file: str) -> Manifest:
    if manifest.detector.heads:
        raise BoxwrightError("this model takes its --labels when it is built by itself")
    labels = choose_labels(file, None, len(manifest.detector.labels))
    return structs.replace(manifest, model=structs.replace(manifest.detector, labels=labels))


def _source_end(text: str) -> int | None:
    """The length of the longest start of `text`, up to an @ or its end, that is a path which exists."""
    ends = [len(text), *(at for at in reversed(range(len(text))) if text[at] == "@")]
    # Unlike Path's, this does not raise for a list of targets that is too long to be a file's name.
    return next((end for end in ends if os.path.exists(text[:end])), None)  # noqa: PTH110


def _refuse_missing_model(folder: Path) -> None:
    """A slip in REPO/NAME would otherwise be looked for on Hugging Face."""
    repo = folder.parent
    if not (folder.suffix or folder.exists()) and repo.is_dir() and list_models(repo):
        require_model(repo, folder.name)


def _is_built(source: str) -> bool:
    folder = Path(source).absolute()
    return folder.is_dir() and bool(list_versions(folder.parent, folder.name))


@contextmanager
def _blaming(flag: str, advice: str = "") -> Iterator[None]:
    """Starts an error with `flag`. Adds `advice` if it suggests a flag, which would go to the detector."""
    try:
        yield
    except BoxwrightError as error:
        message = str(error).replace("--labels", "--then-labels") if flag == "--then" else str(error)
        names_flag = advice and "--" in message.replace("--then-labels", "")
        raise BoxwrightError(f"{flag}: {message}" + (f". {advice}" if names_flag else "")) from error
