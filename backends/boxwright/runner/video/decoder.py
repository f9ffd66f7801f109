"""A stream's runs of packets as pictures, less the stretches that a live stream must shed to keep up."""

import math
import time
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Literal

from boxwright.devices import open_video_codec
from boxwright.manifest import Manifest
from boxwright.pictures import Picture
from boxwright.pipeline.tiling import check_tiles
from boxwright.runner.messages import PacketRun
from boxwright.usage import Fallback
from boxwright_client.video.decoding import Decoded, FrameChooser, PacketDecoder, RawPacket
from boxwright_client.video.display import Display
from boxwright_client.video.protocol import MICROSECONDS, Fate, VideoParameters

# How late a packet may be, at the end of a group of pictures and at its start.
_SHORTEST_LAG_S, _LONGEST_LAG_S = 0.4, 2.0
_USUAL_GROUP = 2 * MICROSECONDS
# As many as may share a call to NVDEC.
_PACKETS_AT_ONCE = 4

# "cut" is for the first packet of a stretch that is shed.
Verdict = Literal["decode", "cut", "skip"]


class Shedder:
    """Chooses where a late stream gives up the rest of its group of pictures.

    The more of its group a stream has had, the less late it may be. All streams wait in the same queues, so
    their lag settles where each gets the same share, and only as many give way as must.
    """

    def __init__(self) -> None:
        self._group = _USUAL_GROUP
        self._key: int | None = None
        self._latest = 0
        self._is_shedding = self._has_resumed = False

    def judge(self, packet: RawPacket, lag_s: float) -> Verdict:
        was_shedding = self._is_shedding
        if packet.is_keyframe:
            if self._key is None:
                lag_s = 0  # only the first may have the parameter sets
            elif packet.pts > self._key:
                self._group = packet.pts - self._key
            self._key = self._latest = packet.pts
            self._has_resumed, self._is_shedding = self._is_shedding, lag_s > self._allowed_s(0)
        elif self._key is not None and packet.pts > self._latest:  # so that no B-frame is cut off
            self._latest = packet.pts
            self._is_shedding = self._is_shedding or lag_s > self._allowed_s(packet.pts - self._key)
        if self._is_shedding:
            return "skip" if was_shedding else "cut"
        # A frame that is shown before its key frame needs the group before.
        return "skip" if self._has_resumed and packet.pts < (self._key or 0) else "decode"

    def _allowed_s(self, since_key: int) -> float:
        longest_s = min(max(self._group / MICROSECONDS, _SHORTEST_LAG_S), _LONGEST_LAG_S)
        return longest_s - (longest_s - _SHORTEST_LAG_S) * min(1, since_key / self._group)


class StreamDecoder:
    def __init__(self, manifest: Manifest, device: int, parameters: VideoParameters) -> None:
        self._detector = manifest.detector
        self._codec = open_video_codec(manifest, device, parameters)
        self._decoder = PacketDecoder(self._codec, parameters.pixel_aspect)
        self._chooser = FrameChooser(parameters.max_fps)
        self._shedder = Shedder()

    def frames(self, run: PacketRun) -> Iterator[tuple[int, Fate, Picture | None]]:
        decoded = self._decode(run)
        for timestamp, fate, frame, pixel_aspect in self._chooser.choose(decoded, run.parameters.newest):
            display = Display(run.parameters.rotation, run.parameters.mirrored, pixel_aspect)
            picture = self._codec.picture(frame, display) if fate == Fate.DETECTED else None
            if picture and run.job.parameters.tile_size:
                check_tiles(self._detector, [picture], run.job.parameters.tile_size)
            yield timestamp, fate, picture

    def close(self) -> None:
        self._codec.close()

    @property
    def fallback(self) -> Fallback | None:
        return self._codec.fallback

    def _decode(self, run: PacketRun) -> Iterator[Decoded]:
        packets = list(map(RawPacket, run.packets, run.times, run.keys))
        step = max(1, len(packets)) if run.due_at is None else _PACKETS_AT_ONCE
        for start in range(0, len(packets), step):
            lag_s = -math.inf if run.due_at is None else time.monotonic() - run.due_at
            judged = [
                (self._shedder.judge(packet, lag_s - (packet.pts - run.times[0]) / MICROSECONDS), packet)
                for packet in packets[start : start + step]
            ]
            for verdict, alike in groupby(judged, itemgetter(0)):
                yield from self._carry_out(verdict, [packet for _, packet in alike])
        if run.ends:
            yield from self._decoder.finish()

    def _carry_out(self, verdict: Verdict, packets: list[RawPacket]) -> Iterator[Decoded]:
        if verdict == "decode":
            self._codec.expect(packets)
            yield from self._decoder.decode_all(packets, are_last=False)
            return
        if verdict == "cut":  # or the frames that it holds would wait for the next key frame
            yield from self._decoder.finish()
        yield from (Decoded(timestamp, Fate.DROPPED) for timestamp in sorted(each.pts for each in packets))
