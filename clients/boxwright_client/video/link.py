"""The way from one opening of a source to the network, whichever side decodes."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from boxwright_client.detections import Detections
from boxwright_client.video.decoding import Packet
from boxwright_client.video.protocol import Fate

MOST_RUN_BYTES = 4 << 20
# One being decoded, one in the network and one on its way.
USUAL_RUNS = 3


class Run(NamedTuple):
    """Packets that follow each other."""

    packets: Sequence[Packet]
    newest: int | None = None  # only this many of the last frames are wanted
    is_last: bool = False


class Seen(NamedTuple):
    timestamp: int
    fate: Fate
    detections: Detections | None = None
    pixels: NDArray[np.uint8] | None = None


class Link(Protocol):
    most_frames: int  # to be detected in one run
    most_runs: int  # of a recording, that are unanswered

    def send(self, run: Run) -> None: ...

    def receive(self) -> list[Seen]:
        """Wait for the frames of the oldest run, in display order."""

    def close(self) -> None:
        """Any thread may call it, to end the wait."""
