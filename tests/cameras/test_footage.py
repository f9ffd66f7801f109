"""Snapshots come from the packets that a camera's worker holds."""

from functools import partial
from types import SimpleNamespace

import av
import numpy as np
import pytest

from boxwright_client.video.packets import Bitstream, RecentPackets
from boxwright_client.video.protocol import MICROSECONDS
from boxwright_tools.cameras.footage import cutter
from tests.video.clips import RATE, frames_of, numbered, write_clip


@pytest.mark.parametrize("error_s", [-0.0005, 0, 0.0005])
@pytest.mark.parametrize("frames", [11, 15], ids=["a key frame", "within a group"])
def test_a_frame_that_is_answered_before_the_next_is_read_has_a_snapshot(tmp_path, frames, error_s):
    path = write_clip(tmp_path / "clip.mp4", numbered(frames))
    with av.open(str(path)) as container:
        bitstream = Bitstream(container.streams.video[0])
        recent = RecentPackets(bitstream, 10)
        for number, packet in enumerate(each for each in container.demux() if each.size):
            recent.add(bitstream.take(packet)._replace(pts=number * MICROSECONDS // RATE))
    cut = cutter(SimpleNamespace(stream=SimpleNamespace(excerpt=partial(recent.cut, 0)), offsets=(0, 0)))
    time = (frames - 1) / RATE + error_s

    assert np.array_equal(cut(time, time).pixels(time), list(frames_of(path))[-1])
    assert cut(time + 1 / RATE, time + 1) is None
