"""When a camera's packets came, how long its reader may rest, and which packets are sent together."""

import heapq
import math
import time

from boxwright_client.video.protocol import MICROSECONDS

# Reading a camera as its packets come wakes a thread a dozen times a frame, which costs six times as much.
# So a reader that has caught up rests, and then reads a gulp: at 30 frames a second, three frames.
_REST_S = 0.075
# A frame cannot be counted before the B-frames that are sent after it. So a gulp ends with the last of those,
# and the reader wakes a little before that is due.
_LONGEST_REST_S, _WAKING_EARLY_S = 0.11, 0.025
# How long a packet waits for the rest of its gulp, should that be late.
_HOLD_S, _HOLD_FOR_B_FRAMES_S = 0.08, 0.15
_WAITED_S, _ON_TIME_S = 0.001, 0.02
# Each window starts with a spell of no rests, which shows how early packets can come.
_WINDOW_S, _RESTLESS_S = 3.0, 0.12
_MOST_REORDERED = 16


class _SendingOrder:
    """Packets are sent at the times of their frames, though B-frames come after a frame that they precede."""

    def __init__(self) -> None:
        self.sent_at = -math.inf  # the last packet, by the camera's clock
        self.interval = math.inf
        # The B-frames before the latest frame, and how many of them are still to come.
        self.b_frames = self.missing = 0
        self._latest = -math.inf
        self._unsorted: list[int] = []

    def add(self, timestamp: int) -> bool:
        """False if packets are further out of order than was known, so that `sent_at` has been wrong."""
        if timestamp > self._latest:
            frames = (timestamp - self._latest) / self.interval if self._unsorted else 1
            self.b_frames = self.missing = max(0, round(frames) - 1)
            self._latest = timestamp
        else:
            self.missing = max(0, self.missing - 1)
        heapq.heappush(self._unsorted, timestamp)
        if timestamp < self.sent_at and len(self._unsorted) <= _MOST_REORDERED:
            return False
        earlier, self.sent_at = self.sent_at, heapq.heappop(self._unsorted)
        if self.sent_at > earlier:
            self.interval = self.sent_at - earlier
        return True


class ReadingPace:
    """Tells from a camera's own clock whether its reader has caught up.

    That a read took long is no proof of catching up, since it may have waited for Python's lock.
    """

    def __init__(self, is_a_frame_behind: bool) -> None:
        """`is_a_frame_behind` is for a source whose packets can be read only once the next has begun."""
        # These are about the last packet.
        self.arrived = 0.0  # when it reached this machine
        self.send_by = 0.0  # it may wait until then for those that follow
        self.rest_s = 0.0
        self._is_a_frame_behind, self._order = is_a_frame_behind, _SendingOrder()
        # The least that our clock has been ahead of the camera's, in this window and in the last.
        self._transit = self._earlier_transit = math.inf
        self._window_start = self._caught_up_at = self._readable_at = 0.0

    def note(self, timestamp: int, asked_at: float) -> None:
        """Call it as soon as a packet has been read."""
        now, order = time.monotonic(), self._order
        if order.add(timestamp):
            late_s = self._lateness_s(now)
        else:
            self._transit = self._earlier_transit = math.inf
            self._window_start, late_s = now, 0
        begun_at, self._readable_at = self._readable_at, max(now - late_s, self._caught_up_at)
        self.arrived = begun_at if self._is_a_frame_behind and begun_at else self._readable_at
        if has_caught_up := late_s < _ON_TIME_S and now - asked_at > _WAITED_S:
            self._caught_up_at = now
        may_rest = has_caught_up and now > self._window_start + _RESTLESS_S
        self.rest_s = max(0, self._gulp_s() - late_s) if may_rest else 0
        if order.missing:
            self.send_by = self._readable_at + _HOLD_FOR_B_FRAMES_S
        else:
            self.send_by = 0 if has_caught_up or order.b_frames else self._readable_at + _HOLD_S

    def _lateness_s(self, now: float) -> float:
        transit = now - self._order.sent_at / MICROSECONDS
        if now > self._window_start + _WINDOW_S:
            self._earlier_transit, self._transit, self._window_start = self._transit, transit, now
        elif transit < self._transit:
            self._transit = transit
        return transit - min(self._transit, self._earlier_transit)

    def _gulp_s(self) -> float:
        order = self._order
        if not order.b_frames:
            return _REST_S
        frames = order.missing or order.b_frames + 1
        return min(frames * order.interval / MICROSECONDS - _WAKING_EARLY_S, _LONGEST_REST_S)
