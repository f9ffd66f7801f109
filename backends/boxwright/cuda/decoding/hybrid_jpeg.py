"""JPEGs where no JPEG engine works: nvImageCodec shares each one's decoding between host and GPU."""

import ctypes
import importlib.util
import os
import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from boxwright.cuda.driver import call, cu
from boxwright.cuda.memory import DevicePicture
from boxwright.cuda.stream import CudaStream
from boxwright.pictures import Picture
from boxwright_client.errors import BoxwrightError

_CODECS_VARIABLE = "NVIMGCODEC_EXTENSIONS_PATH"


class HybridJpeg:
    def __init__(self, stream: CudaStream, threads: int, retained_bytes: int) -> None:
        try:
            nvimgcodec = _import_jpeg_codec()
            backend = nvimgcodec.Backend(nvimgcodec.BackendKind.HYBRID_CPU_GPU)
            self._decoder = nvimgcodec.Decoder(stream.gpu.index, threads, [backend])
        except (ImportError, OSError, RuntimeError) as error:
            raise BoxwrightError(f"it does not start ({' '.join(str(error).split())})") from error
        self._stream = stream
        self._images: list[Any] = []
        # nvImageCodec allocates from the default pool, which otherwise empties at each synchronisation.
        self._pool = None
        has_pools = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
        if call(cu.cuDeviceGetAttribute, has_pools, stream.device):
            self._pool = call(cu.cuDeviceGetDefaultMemPool, stream.device)
            threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            call(cu.cuMemPoolSetAttribute, self._pool, threshold, cu.cuuint64_t(retained_bytes))

    def decode(self, pictures: Mapping[int, Picture]) -> dict[int, DevicePicture]:
        """The pictures that it can decode, valid until the next call. The stream must be idle by then."""
        self._images = []
        if pictures:
            files = [np.frombuffer(picture.host_content, np.uint8) for picture in pictures.values()]
            self._images = self._decoder.decode(files, cuda_stream=self._stream.handle)
        decoded = {}
        for (slot, picture), image in zip(pictures.items(), self._images, strict=True):
            layout = None if image is None else image.__cuda_array_interface__
            # Its reading of the orientation may differ from ours, which a client has already been told.
            if layout and picture.size in (None, layout["shape"][:2]):
                decoded[slot] = DevicePicture(layout["data"][0], *layout["shape"][:2])
        return decoded

    def close(self) -> None:
        self._images, self._decoder = [], None
        if self._pool and self._stream.is_usable():
            call(cu.cuMemPoolTrimTo, self._pool, 0)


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
