"""Which of a stream's frames the network looks at."""

import math
from collections import deque
from collections.abc import Iterable, Iterator

from boxwright_client.video.decoding import Decoded
from boxwright_client.video.protocol import MICROSECONDS, Fate

# Matroska rounds its times to milliseconds.
_ROUNDING = 1000


class FrameChooser:
    """Thins a stream to the first frame in each 1/`max_fps` of a second, whichever frame it starts from."""

    def __init__(self, max_fps: float | None) -> None:
        self._max_fps = max_fps
        self._period: int | None = None

    def choose(self, frames: Iterable[Decoded], newest: int | None) -> Iterator[Decoded]:
        """All of `frames`, in order. With `newest`, only that many of the last are left to be detected."""
        thinned = map(self._thin, frames)
        return thinned if newest is None else _keep_newest(thinned, newest)

    def _thin(self, decoded: Decoded) -> Decoded:
        if not self._max_fps or decoded.fate != Fate.DETECTED:
            return decoded
        earlier = self._period
        self._period = math.floor((decoded.timestamp + _ROUNDING) * self._max_fps / MICROSECONDS)
        return Decoded(decoded.timestamp, Fate.THINNED) if self._period == earlier else decoded


def _keep_newest(frames: Iterable[Decoded], count: int) -> Iterator[Decoded]:
    held: deque[Decoded] = deque()
    wanted = 0
    for decoded in frames:
        held.append(decoded)
        wanted += decoded.fate == Fate.DETECTED
        while wanted > count:
            oldest = held.popleft()
            wanted -= oldest.fate == Fate.DETECTED
            yield Decoded(oldest.timestamp, Fate.DROPPED) if oldest.fate == Fate.DETECTED else oldest
    yield from held
