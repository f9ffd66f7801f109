"""A stream's runs of packets as pictures."""

from collections.abc import Iterator

from boxwright.devices import open_video_codec
from boxwright.manifest import Manifest
from boxwright.pictures import Picture
from boxwright.pipeline.tiling import check_tiles
from boxwright.runner.messages import PacketRun
from boxwright_client.video.choosing import FrameChooser
from boxwright_client.video.decoding import PacketDecoder, RawPacket
from boxwright_client.video.display import Display
from boxwright_client.video.protocol import Fate, VideoParameters


class StreamDecoder:
    def __init__(self, manifest: Manifest, device: int, parameters: VideoParameters) -> None:
        self._detector = manifest.detector
        self._codec = open_video_codec(manifest, device, parameters)
        self._decoder = PacketDecoder(self._codec, parameters.pixel_aspect)
        self._chooser = FrameChooser(parameters.max_fps)

    def frames(self, run: PacketRun) -> Iterator[tuple[int, Fate, Picture | None]]:
        self._codec.expect(packets := list(map(RawPacket, run.packets, run.times, run.keys)))
        decoded = self._decoder.decode_all(packets, run.ends)
        for timestamp, fate, frame, pixel_aspect in self._chooser.choose(decoded, run.parameters.newest):
            display = Display(run.parameters.rotation, run.parameters.mirrored, pixel_aspect)
            picture = self._codec.picture(frame, display) if fate == Fate.DETECTED else None
            if picture and run.job.parameters.tile_size:
                check_tiles(self._detector, [picture], run.job.parameters.tile_size)
            yield timestamp, fate, picture

    def close(self) -> None:
        self._codec.close()

    @property
    def has_fallen_back(self) -> bool:
        return self._codec.has_fallen_back
