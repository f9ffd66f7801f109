"""A stream's runs of packets as pictures."""

from collections.abc import Iterator
from itertools import chain

from boxwright.devices import open_video_codec
from boxwright.manifest import Manifest
from boxwright.pictures import Picture
from boxwright.runner.messages import VideoRun
from boxwright.tiling import check_tiles
from boxwright.video_codec import VideoCodec
from boxwright_client.video.choosing import FrameChooser
from boxwright_client.video.decoding import PacketDecoder, RawPacket
from boxwright_client.video.protocol import Fate


class StreamDecoder:
    """It opens with its first run."""

    def __init__(self, manifest: Manifest, device: int) -> None:
        self._manifest, self._device = manifest, device
        self._parts: tuple[VideoCodec, PacketDecoder, FrameChooser] | None = None

    def frames(self, run: VideoRun) -> Iterator[tuple[int, Fate, Picture | None]]:
        if self._parts is None:
            codec = open_video_codec(self._manifest, self._device, run.parameters)
            self._parts = codec, PacketDecoder(codec), FrameChooser(run.parameters.max_fps)
        codec, decoder, chooser = self._parts
        packets = (RawPacket(*each).to_av() for each in zip(run.packets, run.times, run.keys, strict=True))
        decoded = chain(
            chain.from_iterable(map(decoder.decode, packets)), decoder.finish() if run.ends else ()
        )
        for timestamp, fate, frame in chooser.choose(decoded, run.parameters.newest):
            picture = codec.picture(frame, run.parameters.rotation) if fate == Fate.DETECTED else None
            if picture and run.job.tile_size:
                check_tiles(self._manifest.detector, [picture], run.job.tile_size)
            yield timestamp, fate, picture

    def take_fallbacks(self) -> int:
        if self._parts is None:
            return 0
        codec = self._parts[0]
        fallbacks, codec.fallbacks = codec.fallbacks, 0
        return fallbacks
