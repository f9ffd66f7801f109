"""The GPU's JPEG engines, through nvJPEG's C API. A batch is one call, into memory that is used again."""

import ctypes
import math
import struct
from collections.abc import Mapping, Sequence
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from itertools import accumulate

import numpy as np
from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from boxwright.cuda.decoding import SWITCH_VARIABLE
from boxwright.cuda.driver import CudaError
from boxwright.cuda.memory import DevicePicture, GrowingBuffers
from boxwright.cuda.probe import is_switched_on
from boxwright.cuda.stream import CudaStream
from boxwright.jpeg import JpegLayout
from boxwright.pictures import Picture
from boxwright_client.picture_files import SIDEWAYS
from boxwright_client.pixel_values import Pixels

# From nvjpeg.h. Every function returns 0 for success.
_BACKEND_HARDWARE = 3
_UPSAMPLE_AS_LIBJPEG_DOES = 1 << 5
_OUTPUT_PACKED_RGB = 5
_FULL_CHROMA = 0
_WHOLE_PICTURE = (0, 0, -1, -1)

_ALIGNMENT = 256
_USUAL_SIDES = range(32, 8193)
_MOST_PRECEDENTS = 256


class HardwareJpegError(CudaError):
    pass


class HardwareJpeg:
    def __init__(self, stream: CudaStream, budget_bytes: float = math.inf, is_wanted: bool = True) -> None:
        self._stream = c_void_p(stream.handle)
        self._buffers = GrowingBuffers(budget_bytes)
        self._library, self._state, self._header = c_void_p(), c_void_p(), c_void_p()
        self._settings: list[c_void_p] = []
        self._precedents: set[tuple[bytes, ...]] = set()
        self.is_available = is_wanted and is_switched_on(SWITCH_VARIABLE) and self._start()

    def decode(self, pictures: Mapping[int, Picture]) -> dict[int, DevicePicture]:
        """Queue those that the hardware takes. If one of them fails, all do, with `HardwareJpegError`.

        The results are valid until the next call, and the stream must be idle by then.
        """
        taken = {
            slot: (picture.content, picture.jpeg_layout)
            for slot, picture in pictures.items()
            if picture.jpeg_layout
            and (self.has_precedent(picture) or self._takes(picture, picture.jpeg_layout))
        }
        if not taken:
            return {}
        files, layouts = zip(*taken.values(), strict=True)
        decoded = make_room(self._buffers, layouts)
        # For each picture, four planes' addresses and then their pitches.
        targets = [value for at, _, width in decoded for value in (at, 0, 0, 0, 3 * width, 0, 0, 0)]
        settings = [self._fresh_settings(index, layout) for index, layout in enumerate(layouts)]
        columns = ([*map(_address, files)], [*map(len, files)], targets, settings)
        arrays = [struct.pack(f"{len(values)}N", *values) for values in columns]
        failed = self._slow.nvjpegDecodeBatchedInitialize(
            self._library, self._state, len(taken), 1, _OUTPUT_PACKED_RGB
        ) or self._slow.nvjpegDecodeBatchedEx(self._library, self._state, *arrays, self._stream)
        if failed:
            raise HardwareJpegError(f"nvJPEG failed with status {failed}")
        return dict(zip(taken, decoded, strict=True))

    def has_precedent(self, picture: Picture) -> bool:
        """Whether the engines have taken a file like this. Asking nvJPEG about each file would take 30 us."""
        layout = picture.jpeg_layout
        return (
            layout is not None
            and layout.coding in self._precedents
            and picture.is_plain_jpeg
            and layout.orientation == 1
            and layout.height in _USUAL_SIDES
            and layout.width in _USUAL_SIDES
        )

    def count_engines(self) -> int:
        """How many pictures the hardware decodes at once. 1 where there are no engines."""
        engines, cores = c_uint(), c_uint()
        if self.is_available:
            self._slow.nvjpegGetHardwareDecoderInfo(self._library, byref(engines), byref(cores))
        return max(1, engines.value * cores.value)

    def close(self) -> None:
        if not self.is_available:
            return
        self.is_available = False
        self._buffers.clear()
        self._precedents.clear()
        for settings in self._settings:
            self._slow.nvjpegDecodeParamsDestroy(settings)
        self._slow.nvjpegJpegStreamDestroy(self._header)
        self._slow.nvjpegJpegStateDestroy(self._state)
        self._slow.nvjpegDestroy(self._library)

    def _start(self) -> bool:
        """False on the many GPUs that have no JPEG engine."""
        try:
            path = load_nvidia_dynamic_lib("nvjpeg").abs_path
        except DynamicLibNotFoundError:
            return False
        # The quick calls keep Python's lock: getting it back from another thread would take far longer.
        self._quick, self._slow = ctypes.PyDLL(path), ctypes.CDLL(path)
        nvjpeg, library = self._slow, self._library
        # Jetson has an unrelated library of the same name.
        return hasattr(nvjpeg, "nvjpegCreateEx") and not (
            nvjpeg.nvjpegCreateEx(_BACKEND_HARDWARE, None, None, _UPSAMPLE_AS_LIBJPEG_DOES, byref(library))
            or nvjpeg.nvjpegJpegStateCreate(library, byref(self._state))
            or nvjpeg.nvjpegJpegStreamCreate(library, byref(self._header))
            # However small, this makes nvJPEG keep a pool.
            or nvjpeg.nvjpegDecodeBatchedPreAllocate(
                library, self._state, 1, 1, 1, _FULL_CHROMA, _OUTPUT_PACKED_RGB
            )
        )

    def _takes(self, picture: Picture, layout: JpegLayout) -> bool:
        if not (self.is_available and layout.orientation):
            return False
        nvjpeg, library, header = self._quick, self._library, self._header
        address, nbytes = _address(content := picture.host_content), len(content)
        unsupported, height, width = c_int(), c_uint(), c_uint()
        if (
            nvjpeg.nvjpegJpegStreamParseHeader(library, c_void_p(address), c_size_t(nbytes), header)
            or nvjpeg.nvjpegDecodeBatchedSupported(library, header, byref(unsupported))
            or unsupported
            or nvjpeg.nvjpegJpegStreamGetFrameDimensions(header, byref(width), byref(height))
            or (height.value, width.value) != layout[:2]
        ):
            return False
        if len(self._precedents) >= _MOST_PRECEDENTS:
            self._precedents.clear()
        self._precedents.add(layout.coding)
        return True

    def _fresh_settings(self, index: int, layout: JpegLayout) -> int:
        """nvJPEG writes each picture's size into its settings, and would crop the next picture to that."""
        if index == len(self._settings):
            settings = c_void_p()
            _check(self._quick.nvjpegDecodeParamsCreate(self._library, byref(settings)))
            self._settings.append(settings)
        settings = self._settings[index]
        # A file taken by precedent stays within its room, even if nvJPEG reads another size in it.
        region = (0, 0, layout.width, layout.height) if layout.orientation == 1 else _WHOLE_PICTURE
        _check(self._quick.nvjpegDecodeParamsSetExifOrientation(settings, layout.orientation))
        _check(self._quick.nvjpegDecodeParamsSetROI(settings, *region))
        return settings.value or 0


def make_room(buffers: GrowingBuffers, layouts: Sequence[JpegLayout]) -> list[DevicePicture]:
    """Places for the upright pictures, which last until the next call."""
    room = [-(-3 * layout.height * layout.width // _ALIGNMENT) * _ALIGNMENT for layout in layouts]
    starts = accumulate(room[:-1], initial=buffers.device("pixels", sum(room)).pointer)
    return [
        DevicePicture(start, width, height)
        if orientation in SIDEWAYS
        else DevicePicture(start, height, width)
        for start, (height, width, orientation, _) in zip(starts, layouts, strict=True)
    ]


def _address(file: bytes | memoryview | Pixels) -> int:
    if isinstance(file, memoryview) and not file.readonly:  # from a front; NumPy takes five times as long
        return ctypes.addressof(ctypes.c_char.from_buffer(file))
    return int(np.frombuffer(file, np.uint8).ctypes.data)


def _check(status: int) -> None:
    if status:
        raise CudaError(f"nvJPEG refused a picture's settings with status {status}")
