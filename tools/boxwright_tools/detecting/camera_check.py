"""For `doctor --camera`: logs in to a camera once, watches it briefly, and says what to change."""

import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from boxwright_client.errors import InvalidInputError, LoginRefusedError
from boxwright_client.video.containers import main_stream, open_container, reason_for
from boxwright_client.video.sources import Source
from boxwright_tools.console import Finding

# It watches until it has seen two key frames, within these times.
_SHORTEST_WATCH_S, _LONGEST_WATCH_S = 2, 12
_FARTHEST_KEY_FRAMES_S = 4
_LOWEST_RATE = 5  # below this, a walker's boxes hardly overlap from one frame to the next
_MOST_PIXELS, _FEWEST_PIXELS = 2560 * 1440, 640 * 360
_SLOWEST_DELIVERY = 0.8
_CODEC_TITLES = {"h264": "H.264", "hevc": "HEVC", "mjpeg": "Motion JPEG"}
_GPU_CODECS, _GPU_FORMATS = ("h264", "hevc"), ("yuv420p", "yuvj420p", "yuv420p10le")
_UNTIMED_FORMATS = ("mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc")


class _Arrival(NamedTuple):
    arrived_s: float
    shown_s: float  # by the camera's clock, or by ours if it has none
    is_key: bool
    size: int


def examine_camera(source: Source) -> Iterator[Finding]:
    try:
        container = open_container(source)
    except InvalidInputError as error:
        subject = "login" if isinstance(error, LoginRefusedError) else "camera"
        yield Finding("error", subject, str(error))
        return
    with container:
        yield Finding("ok", "login", "accepted" if source.has_password else "none is needed")
        yield _tls(source)
        try:
            stream = main_stream(container)
        except InvalidInputError as error:
            yield Finding("error", "codec", f"{error}. Set the camera to send H.264 or HEVC")
            return
        arrivals, picture, problem = _watch(container, stream)
        yield _codec(stream, picture, arrivals)
    if problem:
        yield Finding(
            "error", "video", f"it stopped sending frames ({problem}). Check the camera and its network"
        )
    if picture is None:
        remedy = (
            "Set the camera to send a key frame (I-frame) every 2 s, and turn off any encryption of its video"
        )
        yield Finding(
            "error", "video", f"none of the {len(arrivals)} frames that came could be decoded. {remedy}"
        )
    else:
        yield _size(picture)
    if len({each.shown_s for each in arrivals}) > 1:
        yield _rate(arrivals)
        yield _key_frames(arrivals)


def _watch(
    container: InputContainer, stream: VideoStream
) -> tuple[list[_Arrival], av.VideoFrame | None, str | None]:
    """What came, the first picture in it, and why it ended early, if it did."""
    arrivals: list[_Arrival] = []
    picture, key_frames, started = None, 0, time.monotonic()
    is_timed = container.format.name not in _UNTIMED_FORMATS
    try:
        for packet in container.demux(stream):
            arrived_s = time.monotonic() - started
            if picture is None:
                picture = _first_picture(packet)
            if packet.size and not is_timed:
                arrivals.append(_Arrival(arrived_s, arrived_s, packet.is_keyframe, packet.size))
            elif packet.size and packet.pts is not None and packet.time_base:
                shown_s = float(packet.pts * packet.time_base)
                arrivals.append(_Arrival(arrived_s, shown_s, packet.is_keyframe, packet.size))
            else:
                continue
            key_frames += packet.is_keyframe
            if arrived_s > (_SHORTEST_WATCH_S if key_frames > 1 and picture else _LONGEST_WATCH_S):
                return arrivals, picture, None
    except av.FFmpegError as error:
        return arrivals, picture, reason_for(error)
    return arrivals, picture, None if container.duration else "it closed the connection"


def _first_picture(packet: "av.Packet[VideoStream]") -> av.VideoFrame | None:
    try:
        return next(iter(packet.decode()), None)
    except av.FFmpegError:  # what comes before the first key frame
        return None


def _tls(source: Source) -> Finding:
    if not source.uses_tls:
        return Finding("note", "TLS", "not used, so others on this network can see the video")
    if source.insecure:
        remedy = "Give its certificate as `ca`, in place of `insecure`"
        return Finding("warning", "TLS", f"unchecked, so another device could pose as the camera. {remedy}")
    return Finding("ok", "TLS", "its certificate is trusted" + (f" by {source.ca}" if source.ca else ""))


def _codec(stream: VideoStream, picture: av.VideoFrame | None, arrivals: Sequence[_Arrival]) -> Finding:
    name = stream.codec_context.name
    title = _CODEC_TITLES.get(name, name)
    if name not in _GPU_CODECS:
        remedy = "For many cameras, set it to H.264 or HEVC"
        return Finding(
            "warning", "codec", f"{title}, which the GPU's video decoder is not used for. {remedy}"
        )
    if picture and picture.format.name not in _GPU_FORMATS:
        problem = f"{title} in {picture.format.name}, which only the CPU decodes"
        return Finding(
            "warning", "codec", f"{problem}. Set the camera to the Main profile, with 4:2:0 colour"
        )
    if any(later.shown_s < earlier.shown_s for earlier, later in pairwise(arrivals)):
        remedy = "Turn them off in the camera if that matters"
        return Finding(
            "note", "codec", f"{title} with B-frames, which delay results by a few frames. {remedy}"
        )
    return Finding("ok", "codec", title)


def _size(picture: av.VideoFrame) -> Finding:
    size, pixels = f"{picture.width}x{picture.height}", picture.width * picture.height
    if pixels > _MOST_PIXELS:
        cost = f"which takes as much decoding as {pixels / (1920 * 1080):.1f} cameras at 1080p"
        return Finding("note", "size", f"{size}, {cost}. Unless you use tiles, a smaller stream does as well")
    if pixels < _FEWEST_PIXELS:
        return Finding(
            "note", "size", f"{size}, so distant objects may be missed. Try the camera's main stream"
        )
    return Finding("ok", "size", size)


def _rate(arrivals: Sequence[_Arrival]) -> Finding:
    times = sorted({each.shown_s for each in arrivals})
    intervals = [later - earlier for earlier, later in pairwise(times)]
    # A camera's timestamps may jump at its start, and frames that are timed by our clock come in bursts.
    is_ours = arrivals[-1].shown_s == arrivals[-1].arrived_s
    rate = len(intervals) / sum(intervals) if is_ours else 1 / median(intervals)
    megabits = sum(each.size for each in arrivals) / len(arrivals) * rate * 8 / 1e6
    text = f"{rate:.3g} frames/s, at {megabits:.2g} Mbit/s"
    watched_s = arrivals[-1].arrived_s
    if watched_s >= _SHORTEST_WATCH_S and len(arrivals) / watched_s < _SLOWEST_DELIVERY * rate:
        remedy = "Lower its bit rate, or mend the network"
        return Finding(
            "warning", "rate", f"{text}, but {len(arrivals) / watched_s:.3g} a second came. {remedy}"
        )
    if round(rate) < _LOWEST_RATE:
        return Finding("warning", "rate", f"{text}, too few to track moving objects well. Set 10 or more")
    return Finding("ok", "rate", text)


def _key_frames(arrivals: Sequence[_Arrival]) -> Finding:
    keys = [number for number, each in enumerate(arrivals) if each.is_key]
    remedy = (
        "Results start, and resume after a loss, only at a key frame. Set the camera's I-frame interval to "
        "2 s, and turn off its smart codec (H.264+, H.265+ or Zipstream's dynamic GOP)"
    )
    if len(keys) < 2:
        return Finding("warning", "key frames", f"{len(keys)} in {len(arrivals)} frames. {remedy}")
    earlier, later = max(pairwise(keys), key=lambda pair: pair[1] - pair[0])
    seconds = arrivals[later].shown_s - arrivals[earlier].shown_s
    text = "every frame" if later - earlier == 1 else f"every {seconds:.2g} s ({later - earlier} frames)"
    if round(seconds) > _FARTHEST_KEY_FRAMES_S:
        return Finding("warning", "key frames", f"{text}. {remedy}")
    return Finding("ok", "key frames", text)
