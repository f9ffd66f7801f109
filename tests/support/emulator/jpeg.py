"""The GPU's two JPEG decoders, played by OpenCV. They check the choice of decoder, and not nvJPEG."""

from boxwright.cuda.decoding.hardware_jpeg import HardwareJpegError
from boxwright.cuda.memory import DeviceArray, DevicePicture
from boxwright.pictures import decode


class StandInJpeg:
    """Stands for its own class too. `spoil` changes each picture, and the next `failures` batches fail."""

    def __init__(self, spoil=lambda pixels: pixels):
        self.spoil, self.failures, self.decoded, self.is_available = spoil, 0, 0, False

    def __call__(self, stream, *_, is_wanted=True):
        self._stream, self.is_available = stream, is_wanted
        return self

    def decode(self, pictures):
        if self.failures:
            self.failures -= 1
            raise HardwareJpegError("nvJPEG failed with status 6")
        self._arrays = {}
        for slot, picture in pictures.items():
            pixels = self.spoil(decode(picture))
            self._arrays[slot] = DeviceArray(pixels.shape, pixels.dtype)
            self._stream.upload(self._arrays[slot].pointer, pixels)
        self.decoded += len(pictures)
        return {slot: DevicePicture(array.pointer, *array.shape[:2]) for slot, array in self._arrays.items()}

    def damaged(self):
        return []

    def count_engines(self):
        return 1

    def close(self):
        self.is_available = False
