"""A camera's clock against ours: timestamps that keep rising."""

import time

from boxwright_client.video.protocol import MICROSECONDS

# A live source's clock has jumped if it gains this much on ours between two packets.
_JUMP = 10 * MICROSECONDS
# RTSP has no decoding times, and FFmpeg's guesses at them go back a little around B-frames.
_STEP_BACK = MICROSECONDS // 2
_LATENESS_S = 0.1


class Timeline:
    """Microseconds from the source's first packet, across jumps of its clock and reconnections."""

    def __init__(self) -> None:
        self._shift: int | None = None
        self._latest: int | None = None
        self._decoded_at: int | None = None
        self._arrived = 0.0

    def reconnect(self) -> None:
        self._shift = self._decoded_at = None

    def place(self, shown_at: int | None, decoded_at: int | None, interval: int, is_live: bool) -> int:
        """From a packet's own times, if it has them. `interval` is the usual time between frames.

        A recording places only its first packet here.
        """
        now = time.monotonic()
        waited = round((now - self._arrived) * MICROSECONDS) if is_live else interval
        # A packet whose two times disagree so far has a stray one.
        if shown_at is not None and decoded_at is not None and abs(shown_at - decoded_at) > _JUMP:
            shown_at = decoded_at = None
        if shown_at is None:
            # Amid a camera's own times it is the next frame, however long a stall has kept it.
            step = waited if self._shift is None else min(waited, interval)
            placed = 0 if self._latest is None else self._latest + step
        else:
            if self._shift is None or self._has_jumped(decoded_at, waited):
                self._shift = (0 if self._latest is None else self._latest + max(waited, interval)) - shown_at
            placed = shown_at + self._shift
        if placed == self._latest:  # a frame is known by its timestamp
            placed += 1
        # FFmpeg gives up a frozen camera's last packet only at its timeout, which must not shorten the gap.
        expected = self._arrived + (placed - self._latest) / MICROSECONDS if self._latest is not None else now
        self._arrived = min(now, max(expected, self._arrived) + _LATENESS_S)
        self._latest, self._decoded_at = max(placed, self._latest or 0), decoded_at
        return placed

    def _has_jumped(self, decoded_at: int | None, waited: int) -> bool:
        if decoded_at is None or self._decoded_at is None:
            return False
        step = decoded_at - self._decoded_at
        return step < -_STEP_BACK or step > waited + _JUMP
