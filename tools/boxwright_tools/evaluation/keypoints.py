"""What keypoint AP needs of the annotations: their points, and a tolerance for each."""

import math

import numpy as np
from numpy.typing import NDArray

from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log
from boxwright_tools.datasets.coco import Annotations, name_instance

# COCO counts this many detections of a class in an image.
COCO_MOST_POSES = 20
# The share of its box that an object is taken to fill where its area is not given, as in Ultralytics.
BOX_FILL = 0.53
_COCO_POINTS = 17


def annotated_points(annotations: Annotations, count: int) -> list[NDArray[np.float64]]:
    """[count,3] for each annotation. One with fewer points is filled up with unlabelled ones."""
    points = []
    for index, instance in enumerate(annotations.annotations):
        try:
            points.append(np.asarray_chkfinite(instance.keypoints or [], float).reshape(-1, 3))
        except (TypeError, ValueError):
            raise BoxwrightError(
                f"{name_instance(index, instance)} has keypoints that are not x, y and visibility for each"
            ) from None
    if (most := max(map(len, points), default=0)) not in (0, count):
        raise BoxwrightError(f"the model gives {count} keypoints an object, but the dataset has {most}")
    return [np.pad(each, ((0, count - len(each)), (0, 0))) for each in points]


def sigmas_for(annotations: Annotations, count: int) -> list[float] | None:
    """None stands for COCO's, which pycocotools has."""
    if (given := annotations.kpt_oks_sigmas) is not None:
        if len(given) != count or not all(0 < sigma < math.inf for sigma in given):
            raise BoxwrightError(f"kpt_oks_sigmas must be {count} numbers above 0, one for each keypoint")
        return given
    if count == _COCO_POINTS:
        return None
    log.print(
        f"COCO's sigmas are for {_COCO_POINTS} keypoints, so each of these has 1/{count}, as in Ultralytics; "
        "kpt_oks_sigmas in the dataset's file gives your own"
    )
    return [1 / count] * count
