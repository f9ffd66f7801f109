"""Brings a batch of pictures onto the GPU.

Plain JPEGs go to the best decoder that works: its JPEG engines, then nvImageCodec. OpenCV takes the rest.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import cv2
import numpy as np

from boxwright.cuda.decoding.hardware_jpeg import HardwareJpeg, HardwareJpegError
from boxwright.cuda.decoding.hybrid_jpeg import HybridJpeg
from boxwright.cuda.decoding.jpeg_check import check_jpeg_decoder
from boxwright.cuda.memory import DevicePicture, GrowingBuffers
from boxwright.cuda.stream import CudaStream
from boxwright.manifest import Limits
from boxwright.pictures import DeviceFrame, Picture, admit, decode_or_refuse
from boxwright.progress import say
from boxwright.refusal import RefusalError
from boxwright.sizing import cores
from boxwright.usage import Usage
from boxwright_client.errors import BoxwrightError

# Each lane has these threads, for the host's share of JPEG decoding and for formats that only OpenCV reads.
_THREADS = max(min(2, cores()), min(8, cores() // 2))
_say_once = cache(say)


class PictureDecoder:
    def __init__(self, stream: CudaStream, retained_bytes: int, max_batch: int = 32) -> None:
        """Up to `retained_bytes` of buffers are kept from one batch to the next."""
        self._stream, self._retained_bytes = stream, retained_bytes
        self._hardware = HardwareJpeg(stream, retained_bytes)
        self._hybrid: HybridJpeg | None = None
        self._has_tried_hybrid = False
        self._check_engines()
        self._threads = ThreadPoolExecutor(_THREADS)
        self._buffers = GrowingBuffers(retained_bytes)
        self._warm_up(max_batch)

    @property
    def has_engines(self) -> bool:
        return self._hardware.is_available

    def decode(
        self, pictures: Sequence[Picture], usage: Usage
    ) -> list[DevicePicture | DeviceFrame | RefusalError]:
        """The pictures are valid until the next call, and the stream must be idle by then."""
        plain = {index: picture for index, picture in enumerate(pictures) if picture.is_plain_jpeg}
        results: dict[int, DevicePicture | DeviceFrame | RefusalError] = {
            index: picture.content
            for index, picture in enumerate(pictures)
            if isinstance(picture.content, DeviceFrame)
        }
        results.update(self._decode_jpegs(plain, usage))
        if rest := [index for index in range(len(pictures)) if index not in results]:
            decoded = self._through_host([pictures[index] for index in rest], usage)
            results.update(zip(rest, decoded, strict=True))
        return [results[index] for index in range(len(pictures))]

    def only_queues(self, pictures: Sequence[Picture]) -> bool:
        return all(
            isinstance(each.content, DeviceFrame) or self._hardware.has_precedent(each) for each in pictures
        )

    def close(self) -> None:
        self._threads.shutdown()
        self._hardware.close()
        self._buffers.clear()
        if self._hybrid:
            self._hybrid.close()

    def _decode_jpegs(self, pictures: Mapping[int, Picture], usage: Usage) -> Mapping[int, DevicePicture]:
        if self._hardware.is_available:
            try:
                return self._hardware.decode(pictures)
            except HardwareJpegError:
                usage.count("decoder_failures", 1)
                self._check_engines()  # the cause may be no more than one damaged file
        if not self._has_tried_hybrid:
            self._open_hybrid()
        return self._hybrid.decode(pictures) if self._hybrid else {}

    def _check_engines(self) -> None:
        try:
            if self._hardware.is_available:
                check_jpeg_decoder(self._hardware, self._stream)
        except BoxwrightError as error:
            self._hardware.close()
            _say_once(f"nvJPEG's hardware decoder is left out, and nvImageCodec takes its place: {error}")
        self.engines = self._hardware.count_engines()

    def _open_hybrid(self) -> None:
        self._has_tried_hybrid = True
        try:
            self._hybrid = HybridJpeg(self._stream, _THREADS, self._retained_bytes)
            check_jpeg_decoder(self._hybrid, self._stream)
        except BoxwrightError as error:
            if self._hybrid:
                self._hybrid.close()
            self._hybrid = None
            _say_once(f"nvImageCodec is left out, and the CPU takes its place: {error}")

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
