"""A Triton request as the fronts see it, and what they give back."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from msgspec import Struct
from numpy.typing import NDArray

from boxwright.manifest import Detector
from boxwright.refusal import RefusalError
from boxwright.selection import class_scores_for
from boxwright_client.contract import Thresholds, parse_parameters
from boxwright_client.errors import BoxwrightError, InvalidInputError

Arrays = dict[str, NDArray[Any]]


class Request(Struct):
    inputs: Mapping[str, NDArray[Any]]  # each with a batch axis
    parameters: str  # JSON
    outputs: Sequence[str]  # the names that the request wants


# Arrays by output name.
Reply = Arrays | BoxwrightError


class Options(NamedTuple):
    """A request's parameters, as a `Job` takes them."""

    thresholds: Thresholds
    class_scores: bytes
    tile_size: int


def options_reader(detector: Detector) -> Callable[[str], Options]:
    """For a request's `parameters`. Most clients send the same again and again."""
    return lru_cache(maxsize=256)(partial(_read_options, detector))


def _read_options(detector: Detector, text: str) -> Options:
    try:
        sent = json.loads(text)
        given = parse_parameters(sent)
        scores = (
            class_scores_for(given.classes, given.score_threshold, detector.labels) if given.classes else b""
        )
        thresholds = given.thresholds
        if (own := detector.own_iou_threshold) is not None:
            thresholds = thresholds._replace(iou_threshold=_iou_after(own, given.iou_threshold, sent))
        return Options(thresholds, scores, given.tile_size)
    except InvalidInputError as error:
        raise RefusalError("parameter", str(error)) from None
    except ValueError:
        # Triton writes NaN and infinity in a way that is not JSON.
        raise RefusalError("parameter", "a parameter is NaN or infinite; thresholds go from 0 to 1") from None


def _iou_after(own: float, asked: float | None, sent: Mapping[str, object]) -> float:
    """The threshold for NMS after the network's `own`, whose losers cannot be brought back."""
    if asked is not None and asked <= own:
        return asked
    usual = Thresholds().iou_threshold
    # A client that always sends every threshold has not chosen the default.
    if asked is None or (asked == usual and sent.keys() >= set(Thresholds._fields)):
        return max(usual, own)
    raise InvalidInputError(
        f"iou_threshold can be at most {own:g} for this model, not {asked:g}, because its own NMS has "
        "already dropped the boxes that overlap more; leave it out, or build an export with a higher "
        "threshold (for an engine, state that with --engine-iou)"
    )
