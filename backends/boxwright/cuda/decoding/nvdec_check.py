"""Tries NVDEC against FFmpeg on a short clip. H.264 and HEVC define every sample, so they must be equal."""

import threading
from contextlib import closing, suppress
from fractions import Fraction
from functools import cache

import av
import numpy as np
from av.codec.codec import UnknownCodecError

from boxwright.cuda.decoding import nvdec
from boxwright.cuda.decoding.gpu_codec import GpuCodec
from boxwright.cuda.stream import CudaStream
from boxwright.manifest import Limits
from boxwright.photos import PHOTO_FILES
from boxwright.pictures import decode_picture
from boxwright.video_codec import SoftwareCodec
from boxwright_client.errors import BoxwrightError
from boxwright_client.video.decoding import RawPacket
from boxwright_client.video.protocol import MICROSECONDS, VideoParameters

# Each codec's encoder and its options. One clip has B-frames and one has none, as they take different paths.
ENCODERS = {
    "h264": ("libx264", {"preset": "veryfast", "x264-params": "bframes=0:threads=1"}),
    "hevc": ("libx265", {"preset": "ultrafast", "x265-params": "bframes=2:pools=none:log-level=none"}),
}
# Like 1080, this height ends inside a block.
_HEIGHT, _WIDTH = 180, 320
_FRAMES, _FRAMES_A_SECOND = 8, 25
_one_at_a_time = threading.Lock()


class UntriedError(BoxwrightError):
    """The clip never reached NVDEC, which says nothing against it."""


def nvdec_fault(codec: str, gpu_index: int) -> str | None:
    """Why NVDEC must not be given this codec. It is tried once in a process, for the first such video."""
    with _one_at_a_time:
        return _fault(codec, gpu_index) if codec in ENCODERS else None


def check_nvdec(codec: str, gpu_index: int) -> str:
    """Says what agreed, or raises."""
    if nvdec.load_library() is None:
        raise UntriedError("PyNvVideoCodec does not load, so video is decoded in software")
    packets = _clip(codec)
    has_b_frames = packets != sorted(packets, key=lambda packet: packet.pts)
    for low_latency in (False, True)[: 1 + has_b_frames]:  # a camera's B-frames take a path of their own
        _compare(VideoParameters(codec, low_latency=low_latency), packets, gpu_index)
    return f"{_FRAMES} frames are the same as FFmpeg's"


def _compare(parameters: VideoParameters, packets: list[RawPacket], gpu_index: int) -> None:
    stream = CudaStream(gpu_index)
    software = SoftwareCodec(parameters, Limits())
    expected = [frame for packet in (*packets, None) for frame in software.decode(packet)]
    try:
        with closing(GpuCodec(parameters, Limits(), gpu_index)) as hardware:
            hardware.expect(packets)
            found = [frame for packet in (*packets, None) for frame in hardware.decode(packet)]
    except Exception as error:  # PyNvVideoCodec's errors are not ours
        raise BoxwrightError(f"it stops on a sound clip ({' '.join(str(error).split())})") from error
    if hardware.fallback:
        raise UntriedError("it does not open here, so such video is decoded in software")
    if [frame.pts for frame in found if frame.pixels] != [frame.pts for frame in expected]:
        raise BoxwrightError(f"it loses or reorders some of {_FRAMES} frames")
    for number, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        stream.wait_for(ours.pixels.written)
        samples = stream.read(ours.pixels.pointer, (ours.pixels.nbytes,), np.uint8)
        if wrong := np.count_nonzero(samples != theirs.to_ndarray(format="nv12").ravel()):
            raise BoxwrightError(f"it gives {wrong:,} wrong samples in frame {number}")


@cache
def _fault(codec: str, gpu_index: int) -> str | None:
    try:
        with suppress(UntriedError):
            check_nvdec(codec, gpu_index)
    except BoxwrightError as error:
        return f"NVDEC fails its self-test for {codec}: {error}"
    return None


def _clip(codec: str) -> list[RawPacket]:
    """A pan across a photo."""
    name, options = ENCODERS[codec]
    try:
        encoder = av.Codec(name, "w").create("video")
    except UnknownCodecError:
        raise UntriedError(f"this PyAV has no {name} to make a trial clip with") from None
    encoder.height, encoder.width, encoder.pix_fmt = _HEIGHT, _WIDTH, "yuv420p"
    encoder.time_base, encoder.options = Fraction(1, _FRAMES_A_SECOND), dict(options)
    photo, packets = decode_picture(PHOTO_FILES[0].read_bytes()), []
    for number in range(_FRAMES):
        view = photo[3 * number :, 5 * number :][:_HEIGHT, :_WIDTH]
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(view), format="rgb24")
        frame.pts = number
        packets += encoder.encode(frame)
    return [
        RawPacket(bytes(packet), (packet.pts or 0) * MICROSECONDS // _FRAMES_A_SECOND, packet.is_keyframe)
        for packet in (*packets, *encoder.encode(None))
    ]
