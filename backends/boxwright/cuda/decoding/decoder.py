"""Brings a batch of pictures onto the GPU.

Plain JPEGs go to the best decoder that works: its JPEG engines, then our kernels. OpenCV takes the rest.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import cv2
import numpy as np

from boxwright.cuda.decoding.hardware_jpeg import HardwareJpeg, HardwareJpegError
from boxwright.cuda.decoding.jpeg_check import check_jpeg_decoder
from boxwright.cuda.decoding.kernel_jpeg import KernelJpeg
from boxwright.cuda.memory import DevicePicture, GrowingBuffers
from boxwright.cuda.stream import CudaStream
from boxwright.manifest import Limits
from boxwright.pictures import DeviceFrame, Picture, admit, decode_or_refuse
from boxwright.progress import say
from boxwright.refusal import RefusalError
from boxwright.sizing import cores
from boxwright.usage import Usage
from boxwright_client.errors import BoxwrightError

# Each lane has these threads, for files that the GPU leaves to the CPU.
_THREADS = max(min(2, cores()), min(8, cores() // 2))
# Copying an array of up to this many takes less time than handing its batch to another thread.
_QUICK_PIXELS = 1_000_000
_say_once = cache(say)


def _is_quick_to_copy(picture: Picture) -> bool:
    return isinstance(picture.content, DeviceFrame | np.ndarray) and picture.pixel_count <= _QUICK_PIXELS


class PictureDecoder:
    def __init__(
        self, stream: CudaStream, retained_bytes: int, max_batch: int = 32, kernels_first: bool = False
    ) -> None:
        """Up to `retained_bytes` of buffers are kept from one batch to the next."""
        self._stream, self._retained_bytes = stream, retained_bytes
        self._kernels: KernelJpeg | None = None
        self._has_tried_kernels = self._is_provisional = False
        if kernels_first:
            self._open_kernels()
        self._hardware = HardwareJpeg(stream, retained_bytes, is_wanted=not self._kernels)
        self._check_engines()
        if not (self.has_engines or self._has_tried_kernels):
            self._open_kernels()
        self._threads = ThreadPoolExecutor(_THREADS)
        self._buffers = GrowingBuffers(retained_bytes)
        self._warm_up(max_batch)

    @property
    def has_engines(self) -> bool:
        return self._hardware.is_available

    def decode(
        self, pictures: Sequence[Picture], usage: Usage, provisional: bool = False
    ) -> list[DevicePicture | DeviceFrame | RefusalError]:
        """The pictures are valid until the next call, and the stream must be idle by then.

        Our kernels find damage only as they run. A `provisional` call does not wait for that, so its caller
        must ask for `damaged` later.
        """
        plain = {index: picture for index, picture in enumerate(pictures) if picture.is_plain_jpeg}
        results: dict[int, DevicePicture | DeviceFrame | RefusalError] = {
            index: picture.content
            for index, picture in enumerate(pictures)
            if isinstance(picture.content, DeviceFrame)
        }
        results.update(self._with_engines(plain, usage))
        left = {index: picture for index, picture in plain.items() if index not in results}
        self._is_provisional = provisional and bool(left)
        if left:
            results.update(self._with_kernels(left))
        if rest := [index for index in range(len(pictures)) if index not in results]:
            decoded = self._through_host([pictures[index] for index in rest], usage)
            results.update(zip(rest, decoded, strict=True))
        return [results[index] for index in range(len(pictures))]

    def damaged(self) -> list[int]:
        """Once the stream is idle: which pictures of a provisional call the CPU must decode after all."""
        return self._kernels.damaged() if self._kernels and self._is_provisional else []

    def only_queues(self, pictures: Sequence[Picture]) -> bool:
        """Whether a provisional `decode` would return at once."""
        takes = self._hardware.has_precedent
        if self._kernels and not self.has_engines:
            takes = self._kernels.takes
        return all(takes(each) if each.is_plain_jpeg else _is_quick_to_copy(each) for each in pictures)

    def close(self) -> None:
        self._threads.shutdown()
        self._hardware.close()
        self._buffers.clear()
        if self._kernels:
            self._kernels.close()

    def _with_engines(self, pictures: Mapping[int, Picture], usage: Usage) -> Mapping[int, DevicePicture]:
        if self._hardware.is_available:
            try:
                return self._hardware.decode(pictures)
            except HardwareJpegError:
                usage.count("decoder_failures", 1)
                self._check_engines()  # the cause may be no more than one damaged file
        return {}

    def _with_kernels(self, pictures: Mapping[int, Picture]) -> Mapping[int, DevicePicture]:
        if not self._has_tried_kernels:  # a card with engines may never need them
            self._open_kernels()
        if not self._kernels:
            return {}
        decoded = self._kernels.decode(pictures)
        if not self._is_provisional:
            self._stream.synchronize()
            for slot in self._kernels.damaged():
                del decoded[slot]
        return decoded

    def _check_engines(self) -> None:
        try:
            if self._hardware.is_available:
                check_jpeg_decoder(self._hardware, self._stream)
        except BoxwrightError as error:
            self._hardware.close()
            _say_once(f"nvJPEG's hardware decoder is left out, and the JPEG kernels take its place: {error}")
        self.engines = self._hardware.count_engines()

    def _open_kernels(self) -> None:
        self._has_tried_kernels = True
        try:
            kernels = KernelJpeg(self._stream, self._retained_bytes)
            check_jpeg_decoder(kernels, self._stream)
            self._kernels = kernels
        except BoxwrightError as error:
            _say_once(f"the JPEG kernels are left out, and the CPU takes their place: {error}")

    def _warm_up(self, max_batch: int) -> None:
        """Grows the decoders' buffers now, since growing stalls a batch. Noise makes the largest files."""
        noise = np.random.default_rng(0).integers(0, 256, (640, 640, 3), np.uint8)
        full_colour = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
        picture, usage = admit(cv2.imencode(".jpg", noise, full_colour)[1].tobytes(), Limits()), Usage()
        for batch in (max_batch, 1):
            self.decode([picture] * batch, usage)
            self._stream.synchronize()

    def _through_host(self, pictures: Sequence[Picture], usage: Usage) -> list[DevicePicture | RefusalError]:
        files = sum(not isinstance(picture.content, np.ndarray) for picture in pictures)
        usage.count("decoder_fallbacks", files)
        decoded = list((self._threads.map if files > 1 else map)(decode_or_refuse, pictures))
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
