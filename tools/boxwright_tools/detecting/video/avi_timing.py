"""Puts right the timing of an AVI file whose frames came faster than its rate.

AVI has one frame, or none, at each step of a fixed rate, which must be chosen before the first frame.
"""

import shutil
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from boxwright.atomic_files import replacing

_HIGHEST_RATE = 240
# A camera's times jitter, so a rate is judged over several frames.
_FRAMES_FOR_A_RATE = 4
# FFmpeg refuses to write over 60,000 empty steps in a row.
_MOST_EMPTY_STEPS = 59_000


def retime(path: Path, times: Sequence[float]) -> None:
    """Copies the frames, as they are, to a rate that keeps up with their times."""
    frames = min(_FRAMES_FOR_A_RATE, len(times) - 1)
    shortest = np.subtract(times[frames:], times[:-frames]).min() / frames
    step_s = max(shortest, 1 / _HIGHEST_RATE, np.diff(times).max() / _MOST_EMPTY_STEPS)
    rate = Fraction(1 / step_s).limit_denominator(1001)
    with replacing(path) as draft:
        draft.touch()
        shutil.copymode(path, draft)
        _copy(path, draft, times, rate)


def _copy(source: Path, target: Path, times: Sequence[float], rate: Fraction) -> None:
    with av.open(str(source.absolute())) as slowed, av.open(str(target.absolute()), "w", "avi") as retimed:
        stream = retimed.add_stream_from_template(slowed.streams.video[0])
        stream.time_base, step = 1 / rate, -1
        packets = (packet for packet in slowed.demux() if packet.size)
        for packet, time in zip(packets, times, strict=True):
            step = max(round(time * rate), step + 1)
            packet.stream, packet.time_base = stream, 1 / rate
            packet.pts, packet.dts, packet.duration = step, step, 1
            retimed.mux(packet)
