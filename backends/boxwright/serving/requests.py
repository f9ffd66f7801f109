"""A Triton request as the fronts see it, and what they give back."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, Protocol

from msgspec import Struct
from numpy.typing import NDArray

from boxwright.manifest import Detector
from boxwright.refusal import RefusalError
from boxwright.selection import class_scores_for
from boxwright.usage import Usage
from boxwright_client.contract import Thresholds, parse_parameters
from boxwright_client.errors import BoxwrightError, InvalidInputError

Arrays = dict[str, NDArray[Any]]


class Request(Struct):
    inputs: Mapping[str, NDArray[Any]]  # each with a batch axis
    parameters: str  # JSON
    outputs: Sequence[str]  # the names that the request wants


# Arrays by output name.
Reply = Arrays | BoxwrightError


class Later(NamedTuple):
    """A reply that takes so long that the rest of its batch, and the next batches, should not wait for it."""

    # For another thread. It gives a function for the handler's own turn, which makes the reply at once.
    wait: Callable[[], Callable[[], Reply]]


class Handler(Protocol):
    """The work of one Triton model."""

    usage: Usage

    def handle(self, requests: Sequence[Request]) -> Sequence[Reply | Later]:
        """Answer every request of a batch, in order. The arrays stay valid until the next batch."""

    def release_spare_memory(self) -> None: ...

    def is_usable(self) -> bool:
        """After an error: whether the next batch can succeed in this process."""

    def close(self) -> None: ...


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
        given = parse_parameters(json.loads(text))
        scores = (
            class_scores_for(given.classes, given.score_threshold, detector.labels) if given.classes else b""
        )
        return Options(given.thresholds, scores, given.tile_size)
    except InvalidInputError as error:
        raise RefusalError("parameter", str(error)) from None
    except ValueError:
        # Triton writes NaN and infinity in a way that is not JSON.
        raise RefusalError("parameter", "a parameter is NaN or infinite; thresholds go from 0 to 1") from None
