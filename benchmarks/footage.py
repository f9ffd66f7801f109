"""Video to measure with: a camera that pans over a mosaic of photographs, encoded as cameras do."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from statistics import mean

import av
import numpy as np
from av.container import OutputContainer
from av.video.stream import VideoStream
from PIL import Image, ImageOps

from boxwright_client import Client
from boxwright_client.pixel_values import Pixels
from boxwright_client.video.decoding import RawPacket

RATE = 30
GROUP_FRAMES = 60  # from one key frame to the next
_BITS_A_SECOND = 4_000_000  # at 1080p
_PHOTOS_TRIED = 60
_ACROSS, _DOWN = 3, 2
_MARGIN = 1.15
_FRAMES_A_CIRCUIT = 300


def busiest(client: Client, model: str, photos: Sequence[Path]) -> list[Path]:
    return _by_objects(client, model, photos)[-_ACROSS * _DOWN :]


def showing(objects: int, client: Client, model: str, photos: Sequence[Path]) -> list[Path]:
    """Photographs in whose mosaic the model finds about this many objects."""
    ranked, count = _by_objects(client, model, photos), _ACROSS * _DOWN

    def miss(chosen: list[Path]) -> float:
        views = itertools.islice(panning(chosen, _FRAMES_A_CIRCUIT), 0, None, _FRAMES_A_CIRCUIT // 4)
        return abs(mean(map(len, client.detect_many(model, views, masks=False))) - objects)

    return min(
        (ranked[max(0, end - count) : end] for end in range(len(ranked), len(ranked) // 2, -2)), key=miss
    )


def _by_objects(client: Client, model: str, photos: Sequence[Path]) -> list[Path]:
    """In order of how many of their objects are large enough to be found at a third of their size."""
    counts = []
    for found in client.detect_many(model, photos[:_PHOTOS_TRIED], score_threshold=0.6, masks=False):
        sides = (found.boxes[:, 2:] - found.boxes[:, :2]).min(axis=1)
        counts.append(int((sides > max(found.image_size) / 12).sum()))
    return [photos[index] for index in np.argsort(counts, kind="stable")]


def panning(photos: Sequence[Path], frames: int, height: int = 1080, width: int = 1920) -> Iterator[Pixels]:
    cell = round(_MARGIN * width / _ACROSS), round(_MARGIN * height / _DOWN)
    cells = (
        np.asarray(ImageOps.fit(Image.open(path).convert("RGB"), cell)) for path in itertools.cycle(photos)
    )
    mosaic = np.vstack([np.hstack([next(cells) for _ in range(_ACROSS)]) for _ in range(_DOWN)])
    for number in range(frames):
        angle = 2 * math.pi * number / _FRAMES_A_CIRCUIT
        top = round((mosaic.shape[0] - height) * (1 + math.sin(angle)) / 2)
        left = round((mosaic.shape[1] - width) * (1 + math.cos(angle)) / 2)
        yield np.ascontiguousarray(mosaic[top : top + height, left : left + width])


def encode(
    path: Path, photos: Sequence[Path], frames: int, b_frames: int, codec: str = "h264", height: int = 1080
) -> Path:
    """Its groups of pictures are closed and of one length, so that it can be played in a loop."""
    width, bits = height * 16 // 9, round(_BITS_A_SECOND * (height / 1080) ** 2)
    groups = f"keyint={GROUP_FRAMES}:scenecut=0:open-gop=0:bframes={b_frames}"
    # Left to itself, x265 spends little more than half of the bits that it is allowed.
    steady = f"strict-cbr=1:vbv-maxrate={bits // 1000}:vbv-bufsize={bits // 1000}"
    encoder, options = {
        "h264": ("libx264", {"preset": "veryfast", "x264-params": groups}),
        "hevc": ("libx265", {"preset": "ultrafast", "x265-params": f"{groups}:{steady}:log-level=error"}),
    }[codec]
    with av.open(str(unfinished := path.with_suffix(".partial.mp4")), "w") as container:
        stream = container.add_stream(encoder, RATE, options | {"b": str(bits)}, width=width, height=height)
        assert isinstance(stream, VideoStream)
        for pixels in panning(photos, frames, height, width):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode(None))
    return unfinished.rename(path)


def replay(clip: Path, target: OutputContainer, numbers: Iterable[int]) -> None:
    """Writes these frames of the clip, which repeats without end."""
    with av.open(str(clip)) as source:
        stream = target.add_stream_from_template(source.streams.video[0])
        packets = [
            (bytes(each), round((each.pts - each.dts) * each.time_base * RATE), each.is_keyframe)
            for each in source.demux(video=0)
            if each.pts is not None and each.dts is not None
        ]
    target.start_encoding()
    for number in numbers:
        data, frames_held, is_key = packets[number % len(packets)]
        packet = RawPacket(data, number + frames_held, is_key).to_av()
        packet.dts, packet.time_base, packet.stream = number, Fraction(1, RATE), stream
        target.mux(packet)


def looped(clip: Path, path: Path, frames: int, copies: int = 1) -> list[Path]:
    """Files of this many frames, with names like `path`."""
    first, *others = (path.with_stem(f"{path.stem}-{number}") for number in range(copies))
    with av.open(str(first), "w") as target:
        replay(clip, target, range(frames))
    for other in others:
        os.link(first, other)
    return [first, *others]
