"""A Triton request as the stages see it, and what they give back."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

from boxwright.refusal import RefusalError
from boxwright.workspace import ForeignTensor
from boxwright_client.contract import Thresholds, parse_thresholds
from boxwright_client.errors import InvalidInputError


class Job(NamedTuple):
    inputs: Mapping[str, ForeignTensor]
    parameters: str  # JSON
    outputs: Sequence[str]  # the names that the request wants


# Arrays by output name.
Reply = dict[str, Any] | RefusalError


@dataclass
class Tally:
    """What a handler has done since the tally was last taken."""

    batch_sizes: list[int] = field(default_factory=list)
    detections: int = 0
    decoder_fallbacks: int = 0
    stage_seconds: dict[str, float] = field(default_factory=dict)

    def add(self, stage_seconds: Mapping[str, float], decoder_fallbacks: int) -> None:
        for stage, seconds in stage_seconds.items():
            self.stage_seconds[stage] = self.stage_seconds.get(stage, 0) + seconds
        self.decoder_fallbacks += decoder_fallbacks


class Handler(Protocol):
    """The work of one Triton model."""

    def handle(self, jobs: Sequence[Job]) -> list[Reply]:
        """Answer every job of a batch, in order. The arrays stay valid until the next batch."""

    def warm_up(self) -> None: ...

    def take_tally(self) -> Tally: ...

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
