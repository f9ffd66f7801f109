"""What keypoint AP needs of the annotations: their points in the model's order, and a tolerance for each."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from pycocotools.cocoeval import Params

from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log
from boxwright_tools.datasets import keypoint_names
from boxwright_tools.datasets.coco import AnnotatedObject, Annotations, Category, name_instance, name_some

# COCO counts this many detections of a class in an image.
COCO_MOST_POSES = 20
# The share of its box that an object is taken to fill where its area is not given, as in Ultralytics.
BOX_FILL = 0.53
_COCO_POINTS = len(keypoint_names.COCO)

# A model's names for its points, by class id. Empty if it has none.
KeypointNames = Sequence[Sequence[str]]


def in_model_order(
    annotations: Annotations, count: int, names: KeypointNames, category_ids: Mapping[int, int]
) -> Annotations:
    """Puts the annotated points in the model's order, by name. A point that they lack is unlabelled."""
    by_category = {id_: names[class_id] for class_id, id_ in category_ids.items() if class_id < len(names)}
    places = {
        category.id: order
        for category in annotations.categories
        if (order := _places(category, count, by_category.get(category.id, ())))
    }
    if not places:
        return annotations
    sizes = {
        category.id: len(category.keypoints) for category in annotations.categories if category.id in places
    }
    instances = []
    for index, instance in enumerate(annotations.annotations):
        if order := places.get(instance.category_id):
            points, size = _points(index, instance), sizes[instance.category_id]
            if len(points) > size:
                raise BoxwrightError(
                    f"{name_instance(index, instance)} has {len(points)} keypoints, "
                    f"but its category names {size}"
                )
            filled = np.pad(points, ((0, size + 1 - len(points)), (0, 0)))
            instance = replace(instance, keypoints=filled[order].ravel().tolist())
        instances.append(instance)
    sigmas, first = annotations.kpt_oks_sigmas, min(places)
    if sigmas is not None and len(sigmas) == sizes[first]:
        sigmas = [[*sigmas, 1.0][place] for place in places[first]]
    return replace(annotations, annotations=instances, kpt_oks_sigmas=sigmas)


def _places(category: Category, count: int, names: Sequence[str]) -> list[int] | None:
    """Where the category has each of the model's points, or -1. None if they are to be taken as they come."""
    given = keypoint_names.plain(category.keypoints) if isinstance(category.keypoints, list) else []
    stated = keypoint_names.plain(names)
    wanted = stated or (keypoint_names.plain(keypoint_names.COCO) if count == _COCO_POINTS else [])
    places = [given.index(name) if name in given else -1 for name in wanted]
    if not given or not wanted or given == wanted:
        return None
    if set(given) <= set(wanted) or set(wanted) <= set(given):
        whose = "the model's" if stated else "COCO's, since the model names none"
        log.print(f"the keypoints of {category.name} are matched by name to {whose}")
        return places
    if stated and any(place not in (-1, own) for own, place in enumerate(places)):
        missing = [name for name, place in zip(names, places, strict=True) if place < 0]
        raise BoxwrightError(
            f"{category.name} has its keypoints in another order than the model, and none called "
            f"{name_some(missing)}; name them as the model does"
        )
    return None


def _points(index: int, instance: AnnotatedObject) -> NDArray[np.float64]:
    try:
        return np.asarray_chkfinite(instance.keypoints or [], float).reshape(-1, 3)
    except (TypeError, ValueError):
        raise BoxwrightError(
            f"{name_instance(index, instance)} has keypoints that are not x, y and visibility for each"
        ) from None


def annotated_points(annotations: Annotations, count: int) -> list[NDArray[np.float64]]:
    """[count,3] for each annotation. One with fewer points is filled up with unlabelled ones."""
    points = [_points(index, instance) for index, instance in enumerate(annotations.annotations)]
    if (most := max(map(len, points), default=0)) not in (0, count):
        raise BoxwrightError(f"the model gives {count} keypoints an object, but the dataset has {most}")
    return [np.pad(each, ((0, count - len(each)), (0, 0))) for each in points]


def sigmas_for(annotations: Annotations, count: int) -> list[float]:
    """Each keypoint's tolerance."""
    if (given := annotations.kpt_oks_sigmas) is not None:
        if len(given) != count or not all(0 < sigma < math.inf for sigma in given):
            raise BoxwrightError(f"kpt_oks_sigmas must be {count} numbers above 0, one for each keypoint")
        return given
    if count == _COCO_POINTS:
        return list(Params("keypoints").kpt_oks_sigmas)
    log.print(
        f"COCO's sigmas are for {_COCO_POINTS} keypoints, so each of these has 1/{count}, as in Ultralytics; "
        "kpt_oks_sigmas in the dataset's file gives your own"
    )
    return [1 / count] * count
