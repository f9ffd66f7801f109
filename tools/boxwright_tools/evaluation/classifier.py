"""A served classifier's top-1 and top-5 accuracy, on a folder for each class."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from boxwright_client import BoxwrightError, Client
from boxwright_client.contract import Parameters
from boxwright_client.wire import ModelDescription
from boxwright_tools.console import log
from boxwright_tools.datasets.annotated_images import read_class_folders
from boxwright_tools.evaluation.label_matching import match_folders
from boxwright_tools.evaluation.predictions import answers, chosen_classes

_TOP = 5


class Verdict(NamedTuple):
    path: Path
    truth: int
    ranked: list[int]  # the best classes, best first; empty if none passed the threshold
    score: float  # of the first

    @property
    def is_right(self) -> bool:
        return self.ranked[:1] == [self.truth]


@dataclass(frozen=True)
class ClassifierOutcome:
    model: ModelDescription
    version: str
    verdicts: list[Verdict]

    @property
    def paths(self) -> list[Path]:
        return [verdict.path for verdict in self.verdicts]

    @property
    def names(self) -> dict[int, str]:
        return dict(enumerate(self.model.labels))

    def report(self) -> dict[str, Any]:
        by_class = defaultdict(list)
        for verdict in self.verdicts:
            by_class[verdict.truth].append(verdict)
        chosen = Counter(class_id for verdict in self.verdicts for class_id in verdict.ranked[:1])
        classes = []
        for class_id, own in sorted(by_class.items()):
            right, accuracy = sum(verdict.is_right for verdict in own), _accuracy(own)
            classes.append(
                {"name": self.model.labels[class_id], "class_id": class_id, "images": len(own), **accuracy}
                | {"precision": right / chosen[class_id] if chosen[class_id] else None}
                | {"recall": accuracy["top1"]}
            )
        return {
            "model": self.model.name,
            "version": self.version,
            "task": self.model.task,
            "images": len(self.verdicts),
            **_accuracy(self.verdicts),
            "classes": classes,
        }


def judge_classifier(
    client: Client, model: ModelDescription, folder: Path, given: Parameters
) -> ClassifierOutcome:
    names = read_class_folders(folder)
    chosen = chosen_classes(given, model.labels)
    class_ids = match_folders(dict.fromkeys(names.values()), model.labels, given.classes is not None)
    truths = {path: class_ids[name] for path, name in names.items() if class_ids.get(name) in chosen}
    if not truths:
        raise BoxwrightError(f"{folder} has no folder for any label in --classes")
    if others := len(names) - len(truths):
        log.print(f"left out {others} of {len(names)} images, whose folders are not in --classes")
    parameters = given.with_defaults(score_threshold=0, max_detections=_TOP)
    found = list(answers(client, model.name, list(truths), parameters))
    verdicts = [
        Verdict(path, truth, each.class_ids.tolist(), float(each.scores.max(initial=0)))
        for (path, truth), each in zip(truths.items(), found, strict=True)
    ]
    return ClassifierOutcome(model, found[0].model_version, verdicts)


def _accuracy(verdicts: Sequence[Verdict]) -> dict[str, float]:
    return {
        "top1": sum(verdict.is_right for verdict in verdicts) / len(verdicts),
        "top5": sum(verdict.truth in verdict.ranked for verdict in verdicts) / len(verdicts),
    }
