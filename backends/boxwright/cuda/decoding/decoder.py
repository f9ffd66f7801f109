"""Brings a batch of pictures onto the GPU.

Its JPEG engines take what they can, nvImageCodec the other plain JPEGs, and OpenCV the rest.
"""

import ctypes
import importlib.util
import os
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from boxwright.cuda.decoding.hardware_jpeg import DevicePicture as DevicePicture
from boxwright.cuda.decoding.hardware_jpeg import HardwareJpeg
from boxwright.cuda.driver import call, cu
from boxwright.cuda.memory import GrowingBuffers
from boxwright.cuda.stream import Stream
from boxwright.manifest import Limits
from boxwright.pictures import Picture, Pixels, admit, decode
from boxwright.refusal import RefusalError
from boxwright_client.errors import BoxwrightError

# For the host's share of JPEG decoding, and for the formats that only OpenCV reads.
_THREADS = min(4, len(os.sched_getaffinity(0)))
_CODECS_VARIABLE = "NVIMGCODEC_EXTENSIONS_PATH"


class Decoder:
    def __init__(self, stream: Stream, retained_bytes: int, max_batch: int = 32, alone: bool = True) -> None:
        """nvImageCodec keeps up to `retained_bytes` for the next batch. `alone` is as for `HardwareJpeg`."""
        nvimgcodec = _import_jpeg_codec()
        self.fallbacks = 0
        self._stream = stream
        self._hardware = HardwareJpeg(stream, retained_bytes, alone)
        self.engines = self._hardware.count_engines()
        hybrid = nvimgcodec.Backend(nvimgcodec.BackendKind.HYBRID_CPU_GPU)
        self._hybrid = nvimgcodec.Decoder(stream.gpu.index, _THREADS, [hybrid])
        self._threads = ThreadPoolExecutor(_THREADS)
        self._buffers = GrowingBuffers()
        self._held: list[Any] = []
        _retain_pool_memory(stream, retained_bytes)
        self._warm_up(max_batch)

    def decode(self, pictures: Sequence[Picture]) -> list[DevicePicture | RefusalError]:
        """The pictures are valid until the next call, and the stream must be idle by then."""
        self._held = []
        plain = {index: picture for index, picture in enumerate(pictures) if picture.is_plain_jpeg}
        results: dict[int, DevicePicture | RefusalError] = {**self._hardware.decode(plain)}
        if left := [index for index in plain if index not in results]:
            files = [np.frombuffer(pictures[index].content, np.uint8) for index in left]
            self._held = self._hybrid.decode(files, cuda_stream=self._stream.handle)
            for index, image in zip(left, self._held, strict=True):
                if image is not None:
                    layout = image.__cuda_array_interface__
                    results[index] = DevicePicture(layout["data"][0], *layout["shape"][:2])
        if rest := [index for index in range(len(pictures)) if index not in results]:
            results.update(zip(rest, self._through_host([pictures[index] for index in rest]), strict=True))
        return [results[index] for index in range(len(pictures))]

    def close(self) -> None:
        self._threads.shutdown()
        self._hardware.close()
        self._held = []

    def _warm_up(self, max_batch: int) -> None:
        """The decoders stall whenever their buffers grow: noise makes the files large."""
        noise = np.random.default_rng(0).integers(0, 256, (640, 640, 3), np.uint8)
        full_colour = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
        for options, count in ((full_colour, max_batch), ([cv2.IMWRITE_JPEG_PROGRESSIVE, 1], _THREADS)):
            picture = admit(cv2.imencode(".jpg", noise, options)[1].tobytes(), Limits())
            for batch in (count, 1):
                self.decode([picture] * batch)
                self._stream.synchronize()
        if self.fallbacks:
            print("boxwright: nvJPEG does not work here, so JPEGs are decoded on the CPU", file=sys.stderr)
        self.fallbacks = 0

    def _through_host(self, pictures: Sequence[Picture]) -> list[DevicePicture | RefusalError]:
        files = sum(not isinstance(picture.content, np.ndarray) for picture in pictures)
        self.fallbacks += files
        decoded = list((self._threads.map if files > 1 else map)(_decode_or_refuse, pictures))
        nbytes = sum(pixels.nbytes for pixels in decoded if isinstance(pixels, np.ndarray))
        staging, target = self._buffers.pinned("pixels", nbytes), self._buffers.device("pixels", nbytes)
        results: list[DevicePicture | RefusalError] = []
        offset = 0
        for pixels in decoded:
            if isinstance(pixels, RefusalError):
                results.append(pixels)
                continue
            staging.array[offset : offset + pixels.nbytes].reshape(pixels.shape)[...] = pixels
            results.append(DevicePicture(target.pointer + offset, pixels.shape[0], pixels.shape[1]))
            offset += pixels.nbytes
        self._stream.upload(target.pointer, staging.array[:nbytes])
        return results


@cache
def _import_jpeg_codec() -> Any:
    """On import nvImageCodec loads every codec that it ships, and logs errors about those we never use."""
    package = importlib.util.find_spec("nvidia.nvimgcodec")
    if package is None or package.origin is None:
        raise BoxwrightError("nvImageCodec is not installed: add the 'gpu' or 'rtx' extra")
    with tempfile.TemporaryDirectory() as folder:
        for library in Path(package.origin).parent.glob("extensions/libnvjpeg_ext.*"):
            ctypes.CDLL(str(library))  # under its real path, from which it finds nvJPEG
            Path(folder, library.name).symlink_to(library)
        os.environ[_CODECS_VARIABLE] = folder
        try:
            return importlib.import_module(package.name)
        finally:
            del os.environ[_CODECS_VARIABLE]


def _decode_or_refuse(picture: Picture) -> Pixels | RefusalError:
    try:
        return decode(picture)
    except RefusalError as refusal:
        return refusal.detached()


def _retain_pool_memory(stream: Stream, nbytes: int) -> None:
    """nvImageCodec allocates from the default pool, which otherwise empties at each synchronisation."""
    pools = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
    if call(cu.cuDeviceGetAttribute, pools, stream.device):
        pool = call(cu.cuDeviceGetDefaultMemPool, stream.device)
        threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        call(cu.cuMemPoolSetAttribute, pool, threshold, cu.cuuint64_t(nbytes))
