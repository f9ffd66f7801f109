"""Launches `letterbox.cu`."""

import math
import struct
from collections.abc import Sequence
from functools import cache

from boxwright.cuda.kernels.compiler import Kernel
from boxwright.cuda.memory import DeviceArray, DevicePicture
from boxwright.cuda.stream import CudaStream
from boxwright.geometry import Placement, place
from boxwright.manifest import Recipe
from boxwright.pictures import DeviceFrame
from boxwright.workspace import Region
from boxwright_client.video.protocol import HDR_TRANSFERS
from boxwright_client.video.tone_mapping import to_bt709

_PICTURE = struct.Struct("Q7i4x")
# The table of pictures is a launch argument, which saves a copy. CUDA allows 4 kB of arguments.
_PICTURES_A_LAUNCH = 64
_NOWHERE, _NO_PICTURE = Placement(0, 0, 0, 0, 0, 0), bytes(_PICTURE.size)
_FRAME = struct.Struct("Q15i6f4x")
_FRAMES_A_LAUNCH = 32
_ADJUSTMENTS = struct.Struct("2i9f4x")
_ADJUSTED_FRAMES_A_LAUNCH = 16
# The shares of red and blue in luma, by the matrix's number. Like FFmpeg, it takes any other for BT.601.
_BT601 = (0.299, 0.114)
_LUMA_SHARES = {
    1: (0.2126, 0.0722),
    4: (0.3, 0.11),
    7: (0.212, 0.087),
    9: (0.2627, 0.0593),
    10: (0.2627, 0.0593),
}
_METHODS = ("bilinear", "bicubic", "antialiased", "antialiased_bicubic")


def address_of(picture: DevicePicture, region: Region) -> int:
    return picture.pointer + 3 * (region.top * picture.width + region.left)


class Letterbox:
    def __init__(self, stream: CudaStream, recipe: Recipe, canvases: DeviceArray) -> None:
        self._stream, self._recipe, self._canvases = stream, recipe, canvases
        self._kernel = Kernel(stream, "letterbox", "letterbox", threads=256)
        self._frames_kernel = Kernel(stream, "letterbox", "letterbox_frames", threads=256)
        self._adjusted_kernel = Kernel(stream, "letterbox", "letterbox_adjusted_frames", threads=256)
        self._blocks = math.ceil(recipe.height * recipe.width / self._kernel.threads)
        pad = int.from_bytes(bytes(recipe.pad), "little")
        self._settings = (recipe.height, recipe.width, _METHODS.index(recipe.interpolation), pad)

    def run(self, regions: Sequence[Region | None], first_slot: int = 0) -> list[Placement]:
        """A slot with no region is filled with padding."""
        placements = [place(self._recipe, each.height, each.width) if each else _NOWHERE for each in regions]
        pictures, frames, adjusted, marks = [], [], [], {}
        for slot, (region, placement) in enumerate(zip(regions, placements, strict=True), first_slot):
            if region and isinstance(picture := region.picture, DevicePicture):
                pictures.append(_PICTURE.pack(address_of(picture, region), picture.width, *placement))
                continue
            pictures.append(_NO_PICTURE)
            if region and isinstance(frame := region.picture, DeviceFrame):
                if frame.transfer in HDR_TRANSFERS or frame.display.pixel_aspect != 1:
                    adjusted.append(_pack(frame, slot, region, placement) + _pack_adjustments(frame))
                else:
                    frames.append(_pack(frame, slot, region, placement))
                marks[id(frame.written)], frame.written = frame.written, None
        for mark in filter(None, marks.values()):
            self._stream.wait_for(mark)
        if len(frames) + len(adjusted) < len(regions):
            self._run_pictures(pictures, first_slot)
        if frames:
            self._run_frames(self._frames_kernel, frames, _FRAMES_A_LAUNCH)
        if adjusted:
            self._run_frames(self._adjusted_kernel, adjusted, _ADJUSTED_FRAMES_A_LAUNCH)
        return placements

    def _run_frames(self, kernel: Kernel, frames: Sequence[bytes], a_launch: int) -> None:
        for start in range(0, len(frames), a_launch):
            some = frames[start : start + a_launch]
            table = b"".join(some).ljust(a_launch * len(some[0]), b"\0")
            kernel.launch((self._blocks, len(some)), table, self._canvases, *self._settings)

    def _run_pictures(self, pictures: Sequence[bytes], first_slot: int) -> None:
        for start in range(0, len(pictures), _PICTURES_A_LAUNCH):
            some = pictures[start : start + _PICTURES_A_LAUNCH]
            table = b"".join(some).ljust(_PICTURES_A_LAUNCH * _PICTURE.size, b"\0")
            self._kernel.launch(
                (self._blocks, len(some)), table, self._canvases, first_slot + start, *self._settings
            )


def _pack(frame: DeviceFrame, slot: int, region: Region, placement: Placement) -> bytes:
    rotation, mirrored, _ = frame.display
    # Which way the picture's axes run along the stored ones. Turned a quarter, its x runs down the rows.
    is_sideways = rotation in (90, 270)
    flips_rows = (rotation in (180, 270)) != (mirrored and is_sideways)
    flips_columns = (rotation in (90, 180)) != (mirrored and not is_sideways)
    orientation = is_sideways, flips_rows, flips_columns
    layout = (
        frame.stored_height,
        frame.stored_width,
        frame.sample_bytes,
        *orientation,
        region.top,
        region.left,
    )
    return _FRAME.pack(frame.pointer, slot, *layout, *placement, *_conversion(frame.matrix, frame.full_range))


def _pack_adjustments(frame: DeviceFrame) -> bytes:
    width = frame.display.stretched_width(frame.stored_width)
    return _ADJUSTMENTS.pack(width, frame.transfer, *to_bt709(frame.primaries).flat)


@cache
def _conversion(matrix: int, full_range: bool) -> tuple[float, ...]:
    """The fields of the kernel's `Conversion`, which turns YUV into RGB."""
    red, blue = _LUMA_SHARES.get(matrix, _BT601)
    black, luma_gain, chroma_gain = (0, 1.0, 1.0) if full_range else (16, 255 / 219, 255 / 224)
    to_red, to_blue, green = 2 * (1 - red) * chroma_gain, 2 * (1 - blue) * chroma_gain, 1 - red - blue
    return black, luma_gain, to_red, -to_blue * blue / green, -to_red * red / green, to_blue
