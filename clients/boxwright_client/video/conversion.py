"""A decoded frame as the RGB picture that a player shows. It is the letterbox kernel's reference."""

from typing import Any

import av
import cv2
import numpy as np
from av.filter import Graph
from av.video.reformatter import ColorRange, VideoReformatter
from numpy.typing import NDArray

from boxwright_client.video.display import Display, orientation_in
from boxwright_client.video.protocol import HDR_TRANSFERS
from boxwright_client.video.tone_mapping import tone_map

_TURNS = {90: cv2.ROTATE_90_COUNTERCLOCKWISE, 180: cv2.ROTATE_180, 270: cv2.ROTATE_90_CLOCKWISE}
_LEFT_TO_RIGHT = 1
_NEWER_SIDE_DATA = range(28, 36)  # FFmpeg's numbers, from the first that PyAV 17 lacks


class RgbConverter:
    """For one thread at a time. It follows each frame's colour matrix and range, and tone-maps HDR."""

    def __init__(self) -> None:
        self._reformatter = VideoReformatter()  # setting one up takes longer than converting a small frame

    def shown(self, frame: av.VideoFrame, display: Display) -> NDArray[np.uint8]:
        is_hdr = frame.color_trc in HDR_TRANSFERS
        converted = self._reformatter.reformat(frame, format="rgb48le" if is_hdr else "rgb24", threads=1)
        pixels: NDArray[Any] = converted.to_ndarray()
        if is_hdr:
            pixels = tone_map(pixels, frame.color_trc, frame.color_primaries)
        if display.pixel_aspect != 1:
            pixels = cv2.resize(pixels, (display.stretched_width(frame.width), frame.height))
        if display.rotation:
            pixels = cv2.rotate(pixels, _TURNS[display.rotation])
        if display.mirrored:
            pixels = cv2.flip(pixels, _LEFT_TO_RIGHT)
        return np.ascontiguousarray(pixels, np.uint8)


def is_plain_yuv(frame: av.VideoFrame) -> bool:
    """Whether it is as most video is, which every player shows."""
    is_usual_range = frame.color_range != ColorRange.JPEG and frame.color_trc not in HDR_TRANSFERS
    return frame.format.name == "yuv420p" and is_usual_range and not (frame.height % 2 or frame.width % 2)


def orientation_of(frame: av.VideoFrame) -> Display:
    """Ask of a video's first frame: a bitstream that states its orientation does so only at key frames."""
    try:
        side_data: Any = frame.side_data
    except ValueError:
        side_data = _without_newer_side_data(frame).side_data
    matrix = side_data.get("DISPLAYMATRIX")
    return Display() if matrix is None else orientation_in(bytes(matrix))


def _without_newer_side_data(frame: av.VideoFrame) -> av.VideoFrame:
    """PyAV 17 shows none of a frame's side data if it has no name for one kind, such as EXIF."""
    graph = Graph()
    graph.link_nodes(
        graph.add(
            "buffer", f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1"
        ),
        *[graph.add("sidedata", f"mode=delete:type={kind}") for kind in _NEWER_SIDE_DATA],
        graph.add("buffersink"),
    ).configure()
    graph.vpush(frame)
    filtered: av.VideoFrame = graph.vpull()
    return filtered
