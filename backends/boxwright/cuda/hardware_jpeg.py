"""The GPU's JPEG engines, through nvJPEG's C API.

nvImageCodec drives them too, but it makes objects, allocates memory and gives up Python's lock several times
for each picture. Here a batch is one call, into memory that is used again.
"""

import ctypes
from collections.abc import Mapping
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from typing import NamedTuple

import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib

from boxwright.cuda.memory import GrowingBuffers
from boxwright.cuda.stream import Stream
from boxwright.pictures import Picture

# From nvjpeg.h. Every function returns 0 for success.
_BACKEND_HARDWARE = 3
_UPSAMPLE_AS_LIBJPEG_DOES = 1 << 5
_OUTPUT_PACKED_RGB = 5
_FULL_CHROMA = 0
_ORIENTATIONS = range(1, 9)
_FIRST_SIDEWAYS_ORIENTATION = 5
_ALIGNMENT = 256


class DevicePicture(NamedTuple):
    """Upright, packed RGB."""

    pointer: int
    height: int
    width: int


class _File(NamedTuple):
    address: int
    nbytes: int
    settings: int
    height: int
    width: int


class HardwareJpeg:
    def __init__(self, stream: Stream) -> None:
        path = load_nvidia_dynamic_lib("nvjpeg").abs_path
        # The quick calls keep Python's lock: getting it back from another thread would take far longer.
        self._quick, self._slow = ctypes.PyDLL(path), ctypes.CDLL(path)
        self._stream = c_void_p(stream.handle)
        self._buffers = GrowingBuffers()
        self._library, self._state, self._header = c_void_p(), c_void_p(), c_void_p()
        self._settings = {orientation: c_void_p() for orientation in _ORIENTATIONS}
        self.is_available = self._start()

    def decode(self, pictures: Mapping[int, Picture]) -> dict[int, DevicePicture]:
        """Queue those that the hardware takes, which is none if one of them fails.

        The results are valid until the next call, and the stream must be idle by then.
        """
        files = {slot: file for slot, picture in pictures.items() if (file := self._inspect(picture))}
        if not files:
            return {}
        room = [-(-3 * file.height * file.width // _ALIGNMENT) * _ALIGNMENT for file in files.values()]
        pointer = self._buffers.device("pixels", sum(room)).pointer
        decoded = {}
        targets: list[int] = []  # for each picture, four planes' addresses and then their pitches
        for (slot, file), nbytes in zip(files.items(), room, strict=True):
            decoded[slot] = DevicePicture(pointer, file.height, file.width)
            targets += (pointer, 0, 0, 0, 3 * file.width, 0, 0, 0)
            pointer += nbytes
        addresses, lengths, settings, _, _ = zip(*files.values(), strict=True)
        arrays = ((c_size_t * len(values))(*values) for values in (addresses, lengths, targets, settings))
        failed = self._slow.nvjpegDecodeBatchedInitialize(
            self._library, self._state, len(files), 1, _OUTPUT_PACKED_RGB
        ) or self._slow.nvjpegDecodeBatchedEx(self._library, self._state, *arrays, self._stream)
        return {} if failed else decoded

    def close(self) -> None:
        self.is_available = False
        for settings in filter(None, self._settings.values()):
            self._slow.nvjpegDecodeParamsDestroy(settings)
        for handle, destroy in (
            (self._header, self._slow.nvjpegJpegStreamDestroy),
            (self._state, self._slow.nvjpegJpegStateDestroy),
            (self._library, self._slow.nvjpegDestroy),
        ):
            if handle:
                destroy(handle)
                handle.value = None
        self._settings.clear()

    def _start(self) -> bool:
        """False on the many GPUs that have no JPEG engine."""
        nvjpeg, library = self._slow, self._library
        return not (
            nvjpeg.nvjpegCreateEx(_BACKEND_HARDWARE, None, None, _UPSAMPLE_AS_LIBJPEG_DOES, byref(library))
            or nvjpeg.nvjpegJpegStateCreate(library, byref(self._state))
            or nvjpeg.nvjpegJpegStreamCreate(library, byref(self._header))
            # However small, this makes nvJPEG keep a pool.
            or nvjpeg.nvjpegDecodeBatchedPreAllocate(
                library, self._state, 1, 1, 1, _FULL_CHROMA, _OUTPUT_PACKED_RGB
            )
            or any(
                nvjpeg.nvjpegDecodeParamsCreate(library, byref(settings))
                or nvjpeg.nvjpegDecodeParamsSetExifOrientation(settings, orientation)
                for orientation, settings in self._settings.items()
            )
        )

    def _inspect(self, picture: Picture) -> _File | None:
        settings = self._settings.get(picture.jpeg_orientation)
        if not (self.is_available and settings):
            return None
        nvjpeg, library, header = self._quick, self._library, self._header
        address, nbytes = np.frombuffer(picture.content, np.uint8).ctypes.data, len(picture.content)
        unsupported, height, width = c_int(), c_uint(), c_uint()
        if (
            nvjpeg.nvjpegJpegStreamParseHeader(library, c_void_p(address), c_size_t(nbytes), header)
            or nvjpeg.nvjpegDecodeBatchedSupportedEx(library, header, settings, byref(unsupported))
            or unsupported
            # The size that nvJPEG reads is the size that it will write, whatever we made of the header.
            or nvjpeg.nvjpegJpegStreamGetFrameDimensions(header, byref(width), byref(height))
            or not 0 < height.value * width.value <= picture.pixel_count
        ):
            return None
        if picture.jpeg_orientation >= _FIRST_SIDEWAYS_ORIENTATION:
            height, width = width, height
        return _File(address, nbytes, settings.value or 0, height.value, width.value)
