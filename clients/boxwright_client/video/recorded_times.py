"""A recording's own timestamps, mended. It can be read ahead, so a stray one can be told from a pause."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise
from statistics import fmean, median_low
from typing import Any, NamedTuple

# No encoder puts more B-frames in a row, so no packet is further than this from its place in display order.
_MOST_REORDERED = 32
_USUALLY_REORDERED = 4
# More packets than this in a row are no strays: the clock has been set.
_LONGEST_BURST = 8
_FEWEST_STEPS = 4
_STEADY_SHARE = 0.75
_JITTER = 0.25  # of an interval


class Stamp(NamedTuple):
    """A packet in decoding order, and its time. All times here are in microseconds."""

    time: int
    is_key: bool
    packet: Any


def steady_interval(times: Iterable[int]) -> float | None:
    """The time from one frame to the next, if most are evenly spaced."""
    steps = [later - earlier for earlier, later in pairwise(sorted(times))]
    if len(steps) < _FEWEST_STEPS or not (usual := median_low(steps)):
        return None
    # Their mean, since many containers round to milliseconds.
    even = [step for step in steps if abs(step - usual) <= _JITTER * usual]
    return fmean(even) if len(even) >= _STEADY_SHARE * len(steps) else None


class RecordedTimes:
    """Puts a stray packet where its neighbours lack one, and carries on where the clock is set back.

    Uneven times and pauses are kept. A first or last frame has neighbours on one side only, so it counts as
    a stray only if it is further from them than `longest_pause`.
    """

    def __init__(
        self, stamps: Iterator[Stamp], neighbours: int, interval: int, longest_pause: int, has_b_frames: bool
    ) -> None:
        """It holds `neighbours` packets that it has not yet given. `interval` is the usual one."""
        self._stamps, self._neighbours, self._interval = stamps, neighbours, interval
        self._longest_pause = max(longest_pause, _MOST_REORDERED * interval)
        self._has_b_frames = has_b_frames
        self._ahead: deque[Stamp] = deque()
        self._behind: deque[int] = deque()  # mended times, since the clock was last set
        self._window: list[int] = []  # the times of both, sorted
        self._latest = 0

    def starting_at(self, start: int) -> Iterator[tuple[Any, int]]:
        """Each packet and its time, where the first one's is `start`."""
        ahead, behind, window, shift = self._ahead, self._behind, self._window, start
        ahead += islice(self._stamps, self._neighbours)
        window += sorted(stamp.time for stamp in ahead)
        while ahead:
            if following := next(self._stamps, None):
                ahead.append(following)
                insort(window, following.time)
            time, is_key, packet = ahead.popleft()
            if not self._is_plainly_in_place(time):
                if self._is_set_back(time, is_key, islice(ahead, _LONGEST_BURST)):
                    shift += self._latest + self._interval
                    while behind:
                        window.remove(behind.pop())
                window.remove(time)
                time = self._mended(time, is_key)
                while time in behind:  # a frame is known by its time
                    time += 1
                insort(window, time)
            if not behind:
                shift, self._latest = shift - time, time
            elif len(behind) == self._neighbours:
                window.remove(behind.popleft())
            behind.append(time)
            if time > self._latest:
                self._latest = time
            yield packet, time + shift

    def _is_plainly_in_place(self, time: int) -> bool:
        """The quick test, which nearly every packet passes."""
        window, place = self._window, len(self._behind)
        rank = bisect_left(window, time)
        if not (place and rank and self._ahead and rank + 1 < len(window) and window[rank + 1] > time):
            return False
        if rank == place:
            return self._latest < time < self._ahead[0].time or self._is_near_latest(time)
        return self._has_b_frames and self._is_near_latest(time)

    def _is_near_latest(self, time: int) -> bool:
        return abs(time - self._latest) <= (_USUALLY_REORDERED + _JITTER) * self._interval

    def _is_early(self, time: int, is_key: bool) -> bool:
        """More than reordering explains. A key frame is shown after all that was decoded before it."""
        if not self._behind or time > self._latest:
            return False
        if is_key or time < min(self._behind) - _MOST_REORDERED * self._interval:
            return True
        return sum(each >= time for each in self._behind) > _MOST_REORDERED

    def _is_set_back(self, time: int, is_key: bool, following: Iterable[Stamp]) -> bool:
        """After strays, the times jump most of the way back to where they were."""
        if not self._is_early(time, is_key):
            return False
        steps = list(pairwise([time, *(stamp.time for stamp in following)]))
        return bool(steps) and not any(
            2 * (later - earlier) > self._latest - time and (later > self._latest or not is_key)
            for earlier, later in steps
        )

    def _mended(self, time: int, is_key: bool) -> int:
        ahead = self._ahead_on_this_clock(time)
        in_decoding_order = [*self._behind, *(stamp.time for stamp in ahead)]
        others = sorted(in_decoding_order)
        if len(others) < 2:
            return time
        if not self._has_b_frames and others == in_decoding_order and self._is_out_of_order(time, others):
            return self._vacancy(others, reach=0)
        strays = (
            self._is_early(time, is_key)
            or others[0] - time > self._longest_pause
            or self._is_late(time, ahead)
            or self._has_left_a_gap(time, others)
        )
        return self._vacancy(others, _MOST_REORDERED) if strays else time

    def _ahead_on_this_clock(self, time: int) -> list[Stamp]:
        """Up to where the clock is set back, less those that are too early."""
        stamps, kept = list(self._ahead), []
        for at, stamp in enumerate(stamps):
            if self._is_early(stamp.time, stamp.is_key):
                if self._is_set_back(stamp.time, stamp.is_key, stamps[at + 1 : at + 1 + _LONGEST_BURST]):
                    break
            elif self._behind:
                kept.append(stamp)
            # At the start there is only `time` to judge by.
            elif stamp.is_key and at and stamp.time <= time < stamps[at - 1].time:
                break
            elif stamp.time > min(time, stamps[-1].time) - self._longest_pause:
                kept.append(stamp)
        return kept

    def _is_out_of_order(self, time: int, others: Sequence[int]) -> bool:
        """Two that have only changed places may be the stream's first reordered frames."""
        return abs(bisect_left(others, time) - len(self._behind)) > 1

    def _is_late(self, time: int, ahead: Sequence[Stamp]) -> bool:
        overtaken = sum(stamp.time < time for stamp in ahead)
        # A key frame that steps back is a stray itself, or starts a new clock.
        keys = (
            later.time for earlier, later in pairwise(ahead) if later.is_key and later.time > earlier.time
        )
        if overtaken > _MOST_REORDERED or next(keys, time) < time:
            return True
        rest = [stamp.time for stamp in ahead[-2:]] if ahead else [self._latest]
        return time - max(rest) > self._longest_pause and (overtaken > 0 or not ahead)

    def _has_left_a_gap(self, time: int, others: Sequence[int]) -> bool:
        """Reordering hides a small error, unless the frames are evenly spaced but for one near its place."""
        if not (interval := steady_interval(others)):
            return False
        steps = [(later - earlier) / interval for earlier, later in pairwise(others)]
        place = len(self._behind)
        # The window's own ends have gaps, where B-frames lie outside it.
        near = range(max(0, place - _MOST_REORDERED), min(len(steps), place + _MOST_REORDERED))
        uneven = [at for at in near if abs(steps[at] - 1) > _JITTER]
        if len(uneven) != 1 or abs(steps[gap := uneven[0]] - 2) > _JITTER:
            return False
        rank, nearest = bisect_left(others, time), min(abs(time - each) for each in others) / interval
        distance, gaps_distance = abs(rank - place), abs(gap + 1 - place)
        if gaps_distance > _USUALLY_REORDERED or rank == gap + 1:
            return False
        if nearest == 0:
            return gaps_distance < distance or time in self._behind
        if nearest <= 0.5:
            return distance > _USUALLY_REORDERED
        return nearest > _USUALLY_REORDERED and distance > 0

    def _vacancy(self, others: Sequence[int], reach: int) -> int:
        """In the nearest gap. Without one it is the last frame, or takes its place in decoding order."""
        steady, place = steady_interval(others), len(self._behind)
        interval = round(steady or self._interval)
        if not place:
            return others[0] - interval
        near = range(max(1, place - reach), min(len(others), place + reach + 1))
        gaps = (at for at in near if 1.5 < (others[at] - others[at - 1]) / interval < _LONGEST_BURST + 2)
        is_last = steady and len(others) - place < reach
        rank = min(gaps, key=lambda at: abs(at - place), default=len(others) if is_last else place)
        before = others[rank - 1]
        return before + (min(interval, (others[rank] - before) // 2) if rank < len(others) else interval)
