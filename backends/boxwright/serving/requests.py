"""A Triton request as the fronts see it, and what they give back."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from msgspec import Struct
from numpy.typing import NDArray

from boxwright.manifest import Detector
from boxwright.refusal import RefusalError
from boxwright.selection import for_labels
from boxwright_client.contract import Parameters, parse_parameters
from boxwright_client.errors import BoxwrightError, InvalidInputError

Arrays = dict[str, NDArray[Any]]


class Request(Struct):
    inputs: Mapping[str, NDArray[Any]]  # each with a batch axis
    parameters: str  # JSON
    outputs: Sequence[str]  # the names that the request wants


# Arrays by output name.
Reply = Arrays | BoxwrightError


def parameters_reader(detector: Detector) -> Callable[[str], Parameters]:
    """Reads `Request.parameters`. It remembers them, since most clients send the same again and again."""
    return lru_cache(maxsize=256)(partial(_read_parameters, detector))


def _read_parameters(detector: Detector, text: str) -> Parameters:
    try:
        given = parse_parameters(json.loads(text))
        parameters = for_labels(given, detector.labels)
        if (own := detector.own_iou_threshold) is not None:
            return parameters._replace(iou_threshold=_iou_after(own, given))
        return parameters
    except InvalidInputError as error:
        raise RefusalError("parameter", str(error)) from None
    except ValueError:
        # Triton writes NaN and infinity in a way that is not JSON.
        raise RefusalError("parameter", "a parameter is NaN or infinite; thresholds go from 0 to 1") from None


def _iou_after(own: float, given: Parameters) -> float:
    """The IoU threshold for a network that has run its `own` NMS, whose dropped boxes are gone for good."""
    asked, usual = given.iou_threshold, Parameters().iou_threshold
    if "iou_threshold" not in given.chosen:
        return max(usual, own)
    if asked <= own:
        return asked
    # Some clients always send these three, so the default among them is not a choice.
    if asked == usual and {"score_threshold", "max_detections"} <= set(given.chosen):
        return usual
    raise InvalidInputError(
        f"iou_threshold can be at most {own:g} for this model, not {asked:g}, because its own NMS has "
        "already dropped the boxes that overlap more; leave it out, or build an export with a higher "
        "threshold (for an engine, state that with --engine-iou)"
    )
