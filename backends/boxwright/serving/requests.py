"""A Triton request as the fronts see it, and what they give back."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from boxwright.refusal import RefusalError
from boxwright.usage import Usage
from boxwright_client.contract import Thresholds, parse_thresholds
from boxwright_client.errors import BoxwrightError, InvalidInputError

Arrays = dict[str, NDArray[Any]]


class Request(NamedTuple):
    inputs: Mapping[str, NDArray[Any]]  # each with a batch axis
    parameters: str  # JSON
    outputs: Sequence[str]  # the names that the request wants


# Arrays by output name.
Reply = Arrays | BoxwrightError


class Handler(Protocol):
    """The work of one Triton model."""

    usage: Usage

    def handle(self, requests: Sequence[Request]) -> list[Reply]:
        """Answer every request of a batch, in order. The arrays stay valid until the next batch."""

    def release_spare_memory(self) -> None: ...

    def is_usable(self) -> bool:
        """After an error: whether the next batch can succeed in this process."""

    def close(self) -> None: ...


@lru_cache(maxsize=256)
def read_thresholds(parameters: str) -> Thresholds:
    try:
        return parse_thresholds(json.loads(parameters))
    except InvalidInputError as error:
        raise RefusalError("parameter", str(error)) from None
    except ValueError:
        # Triton writes NaN and infinity in a way that is not JSON.
        raise RefusalError("parameter", "a parameter is NaN or infinite; thresholds go from 0 to 1") from None
