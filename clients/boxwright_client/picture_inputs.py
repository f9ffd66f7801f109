"""Whatever a caller gives as a picture, as a file's bytes or as 8-bit colour pixels."""

import io
import os
import re
import sys
from os import PathLike
from typing import IO, TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from boxwright_client.errors import InvalidInputError
from boxwright_client.local_files import note_folder, read_local_file
from boxwright_client.pixel_values import Bands, Pixels, to_rgb

if TYPE_CHECKING:
    from PIL.Image import Image


class Tensor(Protocol):
    """PyTorch's, which is not a dependency."""

    def detach(self) -> Any: ...


Picture: TypeAlias = (
    "str | PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | NDArray[Any] | Tensor | Image"
)
ChannelOrder = Literal["rgb", "bgr"]

# Protobuf and Triton both stop at 2 GiB a request. The server's own, lower limit is its to set.
_MOST_BYTES = 2_000_000_000
_CHANNEL_COUNTS = (1, 3, 4)
# One core copies a 1080p frame in 0.9 ms, which alone would limit a client to 1,100 a second.
_BYTES_WORTH_THREADS = 2_000_000
_URL = re.compile(r"[a-z][a-z0-9+.-]+:/|data:", re.IGNORECASE)  # `Path` makes one slash of two
_DEEP_MODES = ("I", "F")  # how Pillow's modes of more than 8 bits start


class Frame(NamedTuple):
    """uint8 [H,W,3], which may be the caller's own memory."""

    pixels: Pixels
    channel_order: ChannelOrder = "rgb"

    def copy_to(self, target: Pixels, channel_order: ChannelOrder = "rgb") -> Pixels:
        """`target` is contiguous."""
        pixels, swaps = self.pixels, channel_order != self.channel_order
        if pixels.strides[2] == -1:  # as `frame[..., ::-1]` gives, which NumPy copies byte by byte
            pixels, swaps = pixels[..., ::-1], not swaps
        if not swaps and pixels.nbytes < _BYTES_WORTH_THREADS and pixels.strides[1:] == (3, 1):
            target[...] = pixels
            return target
        import cv2

        if pixels.strides[1] == 1:  # each channel is a plane
            cv2.merge([pixels[..., channel] for channel in range(3)][:: -1 if swaps else 1], target)
        else:
            # With no alpha to drop, the second is a plain copy on several cores.
            cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB if swaps else cv2.COLOR_RGBA2RGB, target)
        return target

    def copy(self, channel_order: ChannelOrder = "rgb") -> Pixels:
        return self.copy_to(np.empty(self.pixels.shape, np.uint8), channel_order)


def read_picture(picture: Picture, channel_order: ChannelOrder) -> bytes | Frame:
    """`channel_order` is that of an array or a tensor. Files and Pillow's images know their own."""
    check_channel_order(channel_order)
    if isinstance(picture, bytes | bytearray | memoryview):
        _check_size(len(picture))
        return bytes(picture)
    if isinstance(picture, str | PathLike):
        return _read_path(os.fsdecode(picture))
    if isinstance(picture, np.ndarray) or _is_tensor(picture):
        return _array_frame(picture, channel_order)
    if hasattr(picture, "read"):
        return _read_open_file(picture)
    if _is_pillow_image(picture):
        return _read_pillow_image(picture)
    remedy = {
        "NoneType": ", which is what OpenCV gives for a file or a frame that it cannot read",
        "list": ": use detect_many for several",
    }.get(kind := type(picture).__name__, "")
    raise InvalidInputError(
        f"a picture is a path, bytes, an open file, a NumPy array, a torch tensor or a PIL image, "
        f"not {kind}{remedy}"
    )


def check_channel_order(channel_order: ChannelOrder) -> None:
    if channel_order not in ("rgb", "bgr"):
        raise InvalidInputError(f"channel_order must be 'rgb' or 'bgr', not {channel_order!r}")


def refuse_single_picture(pictures: Any) -> None:
    """Its letters, lines or rows would each be taken for a picture."""
    message = "detect_many takes a list or iterator of pictures; use detect for one"
    if (isinstance(pictures, np.ndarray) and pictures.dtype.kind not in "OUS") or _is_tensor(pictures):
        if pictures.ndim < 4:
            raise InvalidInputError(f"{message}, or list(array) for a stack of grey pictures")
    elif isinstance(pictures, str | bytes | bytearray | PathLike | io.IOBase) or _is_pillow_image(pictures):
        raise InvalidInputError(message)


def _is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_pillow_image(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def _check_size(byte_size: int) -> None:
    if byte_size > _MOST_BYTES:
        raise InvalidInputError(f"the picture has {byte_size:,} bytes; a request holds {_MOST_BYTES:,}")


def _read_path(path: str) -> bytes:
    """With few system calls that hand Python's lock to another thread. `Path.read_bytes` makes eight."""
    try:
        if data := read_local_file(path, may_wait=True):
            return data
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        try:
            _check_size(size := os.fstat(descriptor).st_size)
            data = os.read(descriptor, size + 1)
            if len(data) != size:  # a pipe, or a file that is still being written
                with os.fdopen(descriptor, "rb", closefd=False) as file:
                    data += file.read()
            note_folder(path)
            return data
        finally:
            os.close(descriptor)
    except (OSError, ValueError) as error:
        if _URL.match(path):  # it is not shown, since it may hold a password
            raise InvalidInputError(
                "a URL is not fetched as a picture: pass urllib.request.urlopen(url), "
                "or use detect_video for a stream"
            ) from None
        raise InvalidInputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error


def _read_open_file(file: Any) -> bytes:
    """From its start, as Pillow does, so that one which was just written or read can be used."""
    if isinstance(file, io.TextIOBase):
        raise InvalidInputError("the file is open as text: open it with 'rb'")
    if isinstance(file, getattr(sys.modules.get("cv2"), "VideoCapture", ())):
        raise InvalidInputError("pass a frame that the VideoCapture has read, or use detect_video")
    try:
        if hasattr(file, "seekable") and file.seekable():
            file.seek(0, os.SEEK_END)
            _check_size(file.tell())
            file.seek(0)
        data = file.read()
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"cannot read the open file: {error}") from error
    if not isinstance(data, bytes | bytearray):
        raise InvalidInputError(f"the file's read() gave {type(data).__name__}: pass its bytes instead")
    _check_size(len(data))
    return bytes(data)


def _read_pillow_image(image: Any) -> bytes | Frame:
    """As the server would show the file that it came from: upright, and laid on a background."""
    from PIL import ImageOps

    try:
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith(_DEEP_MODES):  # only the model knows which values are black and white
            image.save(file := io.BytesIO(), "TIFF", compression="raw")
            return file.getvalue()
        mode = "RGBA" if image.has_transparency_data else "RGB"
        pixels = np.asarray(image if image.mode == mode else image.convert(mode))
    except (OSError, ValueError, SyntaxError) as error:
        raise InvalidInputError(f"cannot read the PIL image: {error}") from error
    return _array_frame(pixels, "rgb")


def _array_frame(values: Any, channel_order: ChannelOrder) -> Frame:
    is_tensor = not isinstance(values, np.ndarray)
    if values.dtype != (sys.modules["torch"].uint8 if is_tensor else np.uint8):
        raise InvalidInputError(_type_refusal(str(values.dtype).removeprefix("torch."), is_tensor))
    array = _channels_last(values.detach().cpu().numpy() if is_tensor else np.asarray(values), is_tensor)
    _check_size(3 * array.shape[0] * array.shape[1])
    return Frame(array if array.shape[2] == 3 else _as_three_channels(array), channel_order)


def _as_three_channels(array: Pixels) -> Pixels:
    import cv2

    if array.shape[2] == 1:
        return np.asarray(cv2.cvtColor(array, cv2.COLOR_GRAY2RGB), np.uint8)
    return to_rgb(Bands(cv2.cvtColor(array, cv2.COLOR_RGBA2RGB), cv2.extractChannel(array, 3)), None)


def _type_refusal(kind: str, is_tensor: bool) -> str:
    to_bytes = ".byte()" if is_tensor else ".astype('uint8')"
    remedy = (
        f"For values from 0 to 1, pass (picture * 255).round(){to_bytes}, and do not normalise them"
        if "float" in kind
        else f"For values from 0 to 255, pass picture{to_bytes}. For deeper ones, pass a PNG or TIFF file"
    )
    return f"pixels must be uint8, not {kind}, whose black and white are not known. {remedy}"


def _channels_last(array: Pixels, is_tensor: bool) -> Pixels:
    """[H,W,C]. Where both ends could be the channels, those of an array are last."""
    shape = list(array.shape)
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    array = array[..., None] if array.ndim == 2 else array
    if array.ndim == 3 and array.size:
        is_first, is_last = array.shape[0] in _CHANNEL_COUNTS, array.shape[2] in _CHANNEL_COUNTS
        if is_first and is_last and is_tensor and len(shape) > 2:
            raise InvalidInputError(f"either end of a tensor {shape} could be its channels: pass an array")
        if is_first or is_last:
            return array if is_last else array.transpose(1, 2, 0)
    remedy = ": use detect_many for several pictures" if array.ndim == 4 else ""
    raise InvalidInputError(
        f"pixels must be [H,W], [H,W,C] or [C,H,W] with 1, 3 or 4 channels, not {shape}{remedy}"
    )
