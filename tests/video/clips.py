"""Small videos whose frames say which one they are, in the forms that cameras and phones write."""

import os
from fractions import Fraction

import av
import numpy as np

from boxwright.runner.messages import Job, PacketRun
from boxwright_client.contract import Parameters
from boxwright_client.video.protocol import VideoParameters
from tests.support.graphs import blob_picture

RATE = 25
ORANGE = (220, 110, 30)  # off the axes, so that a wrong colour matrix or range changes its score
_ENCODER_OPTIONS = {
    "libx264": {"crf": "12", "x264-params": "scenecut=0:b-adapt=0"},
    "libx265": {"crf": "12", "x265-params": "log-level=none:scenecut=0:pools=none"},
    "libvpx-vp9": {"crf": "12", "deadline": "realtime"},
    "libvpx": {"crf": "6", "b": "2M"},
    "libsvtav1": {"crf": "12", "preset": "12"},
}
_AV_MATRICES = {"ITU601": 6, "ITU709": 1}


def box_of(number):
    left, top = 4 * (number % 25), 4 * (number // 25 % 16)
    return [left, top, left + 24, top + 16]


def number_in(detections):
    """Of an upright frame, modulo 400."""
    ((left, top, _, _),) = detections.boxes.tolist()
    return round(left / 4) + 25 * round(top / 4)


def numbered(count, size=(96, 128)):
    return (blob_picture(*size, (box_of(number), ORANGE)) for number in range(count))


def add_encoder(
    container,
    size,
    codec="libx264",
    pixel_format="yuv420p",
    group=10,
    b_frames=0,
    options=None,
    rate=RATE,
    **tags,
):
    """`tags` are further attributes of the codec's context."""
    stream = container.add_stream(codec, rate, _ENCODER_OPTIONS.get(codec, {}) | (options or {}))
    context = stream.codec_context
    for name, value in tags.items():
        setattr(context, name, value)
    context.height, context.width, context.pix_fmt = *size, pixel_format
    context.gop_size, context.max_b_frames, context.thread_count = group, b_frames, 1
    return stream


def write_clip(
    path,
    pictures,
    *,
    matrix="ITU601",
    full_range=False,
    rotation=0,
    mirrored=False,
    times=None,
    muxer=None,
    **encoder,
):
    """`pictures` is a count of numbered frames, or RGB arrays. `times` are in milliseconds."""
    pictures = numbered(pictures) if isinstance(pictures, int) else pictures
    with av.open(str(path), "w", options=muxer) as container:
        stream = None
        for number, pixels in enumerate(pictures):
            if stream is None:
                stream = add_encoder(container, pixels.shape[:2], **encoder)
                stream.codec_context.colorspace = _AV_MATRICES[matrix]
                stream.codec_context.color_range = 2 if full_range else 1
                if times:
                    stream.codec_context.time_base = Fraction(1, 1000)
                if rotation or mirrored:
                    stream.set_display_rotation(rotation, hflip=mirrored)
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24").reformat(
                format=stream.codec_context.pix_fmt,
                dst_colorspace=matrix,
                dst_color_range="JPEG" if full_range else "MPEG",
                threads=1,
            )
            frame.pts, frame.time_base = (
                (times[number], Fraction(1, 1000))
                if times
                else (number, Fraction(1, encoder.get("rate", RATE)))
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    # As root, SVT-AV1 makes its caller a real-time thread. Later servers would inherit that.
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    return path


def hdr_signal(pixels, transfer):
    """RGB from 0 to 1 in BT.2020 and PQ (16) or HLG (18), as BT.2408 places an ordinary picture in them."""
    to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]  # BT.2087
    nits = 203 * (pixels / 255) ** 2.4 @ np.transpose(to_bt2020)
    if transfer == 16:
        power = (nits / 10_000) ** (2610 / 16384)
        return ((3424 + 2413 * 32 * power) / (4096 + 2392 * 32 * power)) ** (2523 / 32)
    scene = (nits / 1000) ** (1 / 1.2)
    bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)


def hdr_frame(pixels, transfer):
    """In 4:2:0 of ten bits. Past 255, `pixels` are highlights."""
    red, green, blue = hdr_signal(pixels, transfer).transpose(2, 0, 1)
    luma = 0.2627 * red + 0.678 * green + 0.0593 * blue
    chroma = [512 + 896 * each[::2, ::2] for each in ((blue - luma) / 1.8814, (red - luma) / 1.4746)]
    frame = av.VideoFrame(*luma.shape[::-1], "yuv420p10le")
    for plane, samples in zip(frame.planes, [64 + 876 * luma, *chroma], strict=True):
        np.frombuffer(plane, np.uint16).reshape(plane.height, -1)[:, : plane.width] = np.rint(samples)
    frame.colorspace, frame.color_primaries, frame.color_trc, frame.color_range = 9, 9, transfer, 1
    return frame


def write_hdr_clip(path, pictures, transfer, codec="libx265", **encoder):
    frames = [hdr_frame(pixels, transfer) for pixels in pictures]
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": transfer, "color_range": 1}
    with av.open(str(path), "w") as container:
        size = frames[0].height, frames[0].width
        stream = add_encoder(container, size, codec, "yuv420p10le", **tags | encoder)
        for number, frame in enumerate(frames):
            frame.pts, frame.time_base = number, Fraction(1, RATE)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def copy_clip(source, path, change=lambda number, packet: None, prepare=lambda stream: None):
    """The same packets in another container. `prepare` may alter its stream, and `change` each packet."""
    with av.open(str(source)) as original, av.open(str(path), "w") as target:
        prepare(stream := target.add_stream_from_template(original.streams.video[0]))
        for number, packet in enumerate(each for each in original.demux(video=0) if each.size):
            change(number, packet)
            packet.stream = stream
            target.mux(packet)
    return path


def frames_of(path):
    """Upright RGB, as plain PyAV gives them."""
    with av.open(str(path)) as container:
        for frame in container.decode(video=0):
            yield np.ascontiguousarray(np.rot90(frame.to_ndarray(format="rgb24"), frame.rotation // 90))


def packets_of(path):
    with av.open(str(path)) as container:
        return [(bytes(each), each.pts, each.is_keyframe) for each in container.demux(video=0) if each.size]


def run_of(packets, **parameters):
    """A whole stream in one request, as the runner gets it."""
    columns = map(list, zip(*packets, strict=True))
    return PacketRun(0, True, True, VideoParameters(**parameters), Job(b"", "fused", Parameters()), *columns)


def damage_packet(path, number):
    """Overwrites most of that packet of an MP4 file."""
    with av.open(str(path)) as container:
        packet = list(container.demux(video=0))[number]
    content = bytearray(path.read_bytes())
    content[packet.pos + 5 : packet.pos + packet.size] = b"\xff" * (packet.size - 5)
    path.write_bytes(content)
    return path


def loop_clip(short, path, times):
    """The same packets again and again, with rising timestamps."""
    with av.open(str(short)) as source, av.open(str(path), "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        packets = [packet for packet in source.demux(video=0) if packet.size]
        length = sum(packet.duration for packet in packets)
        for turn in range(times):
            for packet in packets:
                copy = av.Packet(bytes(packet))
                copy.pts, copy.dts = packet.pts + turn * length, packet.dts + turn * length
                copy.time_base, copy.is_keyframe, copy.stream = packet.time_base, packet.is_keyframe, stream
                target.mux(copy)
    return path
