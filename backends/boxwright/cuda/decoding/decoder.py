"""Brings a batch of pictures onto the GPU.

Plain JPEGs go to its JPEG engines or, where it has none, to nvImageCodec. OpenCV takes the rest.
"""

# Each lane's, for the host's share of JPEG decoding and for the formats that only OpenCV reads.
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np

from boxwright.cuda.decoding.hardware_jpeg import HardwareJpeg, HardwareJpegError
from boxwright.cuda.decoding.hybrid_jpeg import HybridJpeg
from boxwright.cuda.memory import DevicePicture, GrowingBuffers
from boxwright.cuda.stream import Stream
from boxwright.manifest import Limits
from boxwright.pictures import DeviceFrame, Picture, admit, decode_or_refuse
from boxwright.refusal import RefusalError
from boxwright.sizing import cores
from boxwright.usage import Usage

_THREADS = max(min(2, cores()), min(8, cores() // 2))


class Decoder:
    def __init__(self, stream: Stream, retained_bytes: int, max_batch: int = 32) -> None:
        """It keeps up to `retained_bytes` for the next batch."""
        self._stream = stream
        self._hardware = HardwareJpeg(stream, retained_bytes)
        self.engines = self._hardware.count_engines()
        self.has_engines = self._hardware.is_available
        self._hybrid = None if self.has_engines else HybridJpeg(stream, _THREADS, retained_bytes)
        self._threads = ThreadPoolExecutor(_THREADS)
        self._buffers = GrowingBuffers(retained_bytes)
        self._warm_up(max_batch)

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
        try:
            results.update((self._hybrid or self._hardware).decode(plain))
        except HardwareJpegError:
            usage.count("decoder_failures", 1)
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

    def _warm_up(self, max_batch: int) -> None:
        """The decoders stall whenever their buffers grow: noise makes the files large."""
        noise = np.random.default_rng(0).integers(0, 256, (640, 640, 3), np.uint8)
        full_colour = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
        picture, usage = admit(cv2.imencode(".jpg", noise, full_colour)[1].tobytes(), Limits()), Usage()
        for batch in (max_batch, 1):
            self.decode([picture] * batch, usage)
            self._stream.synchronize()
        if usage.counts.get("decoder_fallbacks"):
            print("boxwright: nvJPEG does not work here, so JPEGs are decoded on the CPU", file=sys.stderr)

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
