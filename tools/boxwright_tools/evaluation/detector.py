"""A served detector's AP, precision and recall, overall and by class."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

from boxwright_client import BoxwrightError, Client, Detections
from boxwright_client.class_filter import format_classes, parse_classes
from boxwright_client.contract import MOST_DETECTIONS, MOST_TILED_DETECTIONS, Parameters
from boxwright_client.wire import ModelDescription
from boxwright_tools.console import log
from boxwright_tools.datasets.annotated_images import AnnotatedImages
from boxwright_tools.datasets.coco import Annotations, by_image, id_key
from boxwright_tools.datasets.yolo.dataset import in_pixels, object_in_pixels
from boxwright_tools.evaluation import average_precision, keypoints
from boxwright_tools.evaluation.comparison import AveragePrecision, Comparison, Kind
from boxwright_tools.evaluation.label_matching import (
    Matching,
    match_and_report,
    match_categories,
    only_categories,
)
from boxwright_tools.evaluation.operating_points import OperatingPoint, Ranking
from boxwright_tools.evaluation.predictions import answers, chosen_classes
from boxwright_tools.evaluation.similarity import MaskMeasures, measure_masks


@dataclass(frozen=True)
class DetectorOutcome:
    model: ModelDescription
    version: str
    parameters: Parameters
    paths: list[Path]  # by `Mark.image`
    names: dict[int, str]  # by category id
    matching: Matching
    comparisons: dict[Kind, Comparison]

    @property
    def main(self) -> Comparison:
        """The one that precision, recall and the thresholds come from."""
        return self.comparisons.get("oriented") or self.comparisons["box"]

    @property
    def least_score(self) -> float:
        """Every class's detections are known down to this."""
        return max(self._floors.values())

    @cached_property
    def ranking(self) -> Ranking:
        return Ranking(self.main.finds.scores, self.main.finds.is_paired, len(self.main.objects.scores))

    @cached_property
    def best(self) -> OperatingPoint:
        """With one threshold for all classes, every object weighing the same."""
        return self.ranking.best(self.least_score) or self.ranking.at(self.least_score)

    @cached_property
    def rankings(self) -> dict[int, Ranking]:
        """Of each category that has objects."""
        finds, counts = self.main.finds, Counter(self.main.objects.category_ids.tolist())
        rows = {id_: slice(*finds.category_ids.searchsorted([id_, id_ + 1])) for id_ in counts}
        return {
            id_: Ranking(finds.scores[rows[id_]], finds.is_paired[rows[id_]], counts[id_])
            for id_ in self.names
            if id_ in counts
        }

    @cached_property
    def best_by_category(self) -> dict[int, OperatingPoint]:
        """Of each category of which something was found."""
        points = {id_: ranking.best(self._floors.get(id_, 0)) for id_, ranking in self.rankings.items()}
        return {id_: point for id_, point in points.items() if point}

    def report(self) -> dict[str, Any]:
        return {
            "model": self.model.name,
            "version": self.version,
            "task": self.model.task,
            "images": len(self.paths),
            **_by_kind({kind: each.overall for kind, each in self.comparisons.items()}),
            "unmatched_labels": self.matching.unmatched_labels,
            "unmatched_categories": self.matching.unmatched_categories,
            "best_f1": {**self.best._asdict(), "classes": self._classes_text()},
            "classes": [self._class_report(id_) for id_ in self.rankings],
        }

    @cached_property
    def _floors(self) -> dict[int, float]:
        """The score threshold that each category was asked for with."""
        own = parse_classes(self.parameters.classes) if self.parameters.classes else {}
        scores = {
            id_: own.get(self.model.labels[class_id]) for class_id, id_ in self.matching.category_ids.items()
        }
        return {
            id_: self.parameters.score_threshold if score is None else score for id_, score in scores.items()
        }

    def _class_report(self, id_: int) -> dict[str, Any]:
        ranking, own_best = self.rankings[id_], self.best_by_category.get(id_)
        _, precision, recall, f1 = ranking.at(self.best.score)
        return {
            "name": self.names[id_],
            "objects": ranking.objects,
            **_by_kind({kind: each.by_category.get(id_) for kind, each in self.comparisons.items()}),
            "precision": precision,
            "recall": recall,
            "f1": f1,
            "best_f1": own_best and own_best._asdict(),
        }

    def _classes_text(self) -> str:
        """`--classes` drops what it does not name, so a class with no best threshold gets the overall one."""
        return format_classes(
            {
                self.model.labels[class_id]: self.best_by_category.get(id_, self.best).score
                for class_id, id_ in self.matching.category_ids.items()
            }
        )


def judge_detector(
    client: Client,
    model: ModelDescription,
    dataset: AnnotatedImages,
    given: Parameters,
    max_per_class: int | None,
) -> DetectorOutcome:
    annotations, matching = _chosen(dataset.annotations, model, given)
    given = _with_room_for(annotations, model, given)
    parameters = given.with_defaults(
        score_threshold=average_precision.SCORE_THRESHOLD, max_detections=_usual_count(model, given)
    )
    if parameters.score_threshold < model.least_score:
        log.print(
            f"note: the model's own NMS drops what scores under {model.least_score:g}, so this is its AP at "
            "that threshold; export it with a lower one to compare it with published figures"
        )
    found: dict[int | str, Detections] = {}
    measured: dict[int | str, MaskMeasures] = {}
    instances = by_image(annotations.annotations)
    stream = answers(client, model.name, dataset.paths, parameters, annotations.has_masks)
    for image, detections in zip(annotations.images, stream, strict=True):
        if not found and detections.keypoints is not None:
            count = detections.keypoints.shape[1]
            annotations = keypoints.in_model_order(
                annotations, count, model.keypoint_names, matching.category_ids
            )
            # A wrong number of points should not show only after the whole run.
            keypoints.annotated_points(annotations, count)
        found[image.id] = detections
        if detections.masks is not None:
            # Here, while the server works on the next pictures.
            own = instances[image.id]
            own = (
                [object_in_pixels(each, *detections.image_size) for each in own]
                if dataset.in_fractions
                else own
            )
            measured[image.id] = measure_masks(own, detections, matching.category_ids)
    if dataset.in_fractions:
        annotations = in_pixels(annotations, {id_: each.image_size for id_, each in found.items()})
    # COCO's own limits hold until more detections are asked for.
    is_usual = "max_detections" not in given.chosen and not given.tile_size
    most = max_per_class or (None if is_usual else parameters.max_detections)
    comparisons = average_precision.compare_all(annotations, found, matching.category_ids, most, measured)
    paths = dict(zip(found, dataset.paths, strict=True))
    return DetectorOutcome(
        model,
        next(iter(found.values())).model_version,
        parameters,
        [paths[image_id] for image_id in sorted(found, key=id_key)],
        {category.id: category.name for category in annotations.categories},
        matching,
        comparisons,
    )


def _chosen(
    annotations: Annotations, model: ModelDescription, given: Parameters
) -> tuple[Annotations, Matching]:
    """With `--classes`, the other categories are not looked for, so they are not scored."""
    if given.classes is None:
        return annotations, match_and_report(model.labels, annotations)
    chosen = chosen_classes(given, model.labels)
    every = match_categories(model.labels, annotations).category_ids
    category_ids = {class_id: id_ for class_id, id_ in every.items() if class_id in chosen}
    annotations = only_categories(annotations, set(category_ids.values()))
    if not annotations.annotations:
        raise BoxwrightError("the dataset has no object of any label in --classes")
    unmatched = list(dict.fromkeys(model.labels[class_id] for class_id in sorted(chosen - set(category_ids))))
    return annotations, Matching(category_ids, unmatched, []).reported()


def _usual_count(model: ModelDescription, given: Parameters) -> int:
    if given.tile_size:
        return MOST_DETECTIONS
    if model.task == "oriented":
        return average_precision.MOST_ORIENTED_DETECTIONS
    return average_precision.COCO_MOST_DETECTIONS


def _with_room_for(annotations: Annotations, model: ModelDescription, given: Parameters) -> Parameters:
    """Under the usual limit, not even a perfect model could find all the objects of a crowded image."""
    most = max(Counter(instance.image_id for instance in annotations.annotations).values(), default=0)
    limit = given.with_defaults(max_detections=_usual_count(model, given)).max_detections
    if most <= limit:
        return given
    if "max_detections" in given.chosen:
        log.print(f"warning: an image has {most} objects, but only {limit} detections are asked for")
        return given
    room = MOST_TILED_DETECTIONS if given.tile_size else MOST_DETECTIONS
    log.print(
        f"An image has {most} objects, so up to {room:,} detections count, and not the usual {limit:,}."
    )
    return given.with_defaults(max_detections=room)


def _by_kind(scores: Mapping[Kind, AveragePrecision | None]) -> dict[str, Any]:
    kinds: Iterable[Kind] = get_args(Kind)
    return {kind: None if (found := scores.get(kind)) is None else found._asdict() for kind in kinds}
