"""A camera's clock against ours: timestamps that keep rising, and whether its reader has caught up."""

import heapq
import math
import time

from boxwright_client.video.protocol import MICROSECONDS

# A live source's clock has jumped if it gains this much on ours between two packets.
_JUMP = 10 * MICROSECONDS
# RTSP has no decoding times, and FFmpeg's guesses at them go back a little around B-frames.
_STEP_BACK = MICROSECONDS // 2
_LATENESS_S = 0.1

# Reading a camera as its packets come wakes a thread a dozen times a frame, which costs six times as much.
# So a reader that has caught up rests. B-frames already wait for each other, so their reader rests less.
_REST_S, _REST_WITH_B_FRAMES_S = 0.075, 0.058
_WAITED_S, _ON_TIME_S = 0.001, 0.02
# Each window starts with a spell of no rests, which shows how early packets can come.
_WINDOW_S, _RESTLESS_S = 3.0, 0.12
_MOST_REORDERED = 16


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


class ReadingPace:
    """Tells from a camera's own clock whether its reader has caught up, and when each packet came.

    That a read took long is no proof of catching up, since it may have waited for Python's lock.
    """

    def __init__(self) -> None:
        self.rest_s = 0.0  # how long the reader may rest after the last packet
        self._unsorted: list[int] = []
        self._reordered, self._sent_at = 0, -math.inf
        # The least that our clock has been ahead of the camera's, in this window and in the last.
        self._transit = self._earlier_transit = math.inf
        self._window_start = self._caught_up_at = 0.0

    def arrival(self, timestamp: int, asked_at: float) -> float:
        """Call it as soon as a packet has been read."""
        now = time.monotonic()
        # Packets are sent at the times of their frames, though not in that order.
        heapq.heappush(self._unsorted, timestamp)
        if timestamp < self._sent_at and self._reordered < _MOST_REORDERED:
            self._reordered += 1
            self._transit = self._earlier_transit = math.inf
            self._window_start, self.rest_s = now, 0
            return now
        self._sent_at = heapq.heappop(self._unsorted)
        transit = now - self._sent_at / MICROSECONDS
        if now > self._window_start + _WINDOW_S:
            self._earlier_transit, self._transit, self._window_start = self._transit, transit, now
        elif transit < self._transit:
            self._transit = transit
        late_s = transit - min(self._transit, self._earlier_transit)
        arrived, self.rest_s = max(now - late_s, self._caught_up_at), 0
        if late_s < _ON_TIME_S and now - asked_at > _WAITED_S:
            self._caught_up_at = now
            if now > self._window_start + _RESTLESS_S:
                self.rest_s = (_REST_WITH_B_FRAMES_S if self._reordered else _REST_S) - late_s
        return arrived
