"""Cuts a recording's runs where its closed groups of pictures start, so that two decoders can take turns."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from boxwright.runner.messages import PacketRun
from boxwright_client.video.protocol import VideoParameters

# A new decoder can start at a packet that has both sequence parameters and an IDR picture.
_UNITS = {
    "h264": (re.compile(rb"\0\0\x01[\x27\x47\x67]"), re.compile(rb"\0\0\x01[\x25\x45\x65]")),
    "hevc": (re.compile(rb"\0\0\x01\x42"), re.compile(rb"\0\0\x01[\x26\x28]")),
}
_HEADER_BYTES = 4096
# A decoder runs dry at the end of each turn.
_FEWEST_PACKETS_A_TURN = 24


class GroupCutter:
    def __init__(self, parameters: VideoParameters) -> None:
        # A camera is never ahead, and thinning must see every frame.
        is_wanted = not (parameters.low_latency or parameters.max_fps)
        self._units = _UNITS.get(parameters.codec, ()) if is_wanted else ()
        self._packets_this_turn = 0

    def parts(self, run: PacketRun, may_cut: bool) -> Iterator[PacketRun]:
        """Each but the last `ends` its decoder's turn."""
        start = 0
        if may_cut and self._units and run.parameters.newest is None:
            for at, is_key in enumerate(run.keys):
                is_due = is_key and self._packets_this_turn + at - start >= _FEWEST_PACKETS_A_TURN
                if is_due and all(unit.search(run.packets[at], 0, _HEADER_BYTES) for unit in self._units):
                    yield _part(run, slice(start, at), ends=True)
                    start, self._packets_this_turn = at, 0
        self._packets_this_turn += len(run.packets) - start
        yield _part(run, slice(start, None), run.ends)


def _part(run: PacketRun, span: slice, ends: bool) -> PacketRun:
    return replace(run, packets=run.packets[span], times=run.times[span], keys=run.keys[span], ends=ends)
