"""What a counter reports."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

Kind = Literal["forward", "backward", "enter", "exit", "appear", "leave", "linger", "crowd"]


class Event(NamedTuple):
    kind: Kind
    place: str  # the line's or zone's name; empty for `appear` and `leave`
    track_id: int  # for a crowd, the last to come in
    label: str
    time: float  # when it happened, which for an object that vanished is its last sighting
    seconds: float | None  # for `exit` and `linger`, how long it was inside; for `leave`, in view
    box: tuple[float, ...]  # x1, y1, x2, y2
    score: float
    # For a crowd, how many are inside.
    count: int | None = None  # type: ignore[assignment]
    box_time: float | None = None  # of the frame that `box` is in, which may be later than `time`
    answers: Mapping[str, Any] | None = None  # its stages', by name, as in JSON
    joined_ids: tuple[int, ...] = ()  # all its tracks, since a car may be taken for a truck for a while
