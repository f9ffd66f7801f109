"""What each of a runner's `DecoderProcesses` does. It takes the quickest way to a file's pixels."""

import ctypes
import mmap
import os
import pickle
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress

import cv2
import imagecodecs
import kornia_rs
import numpy as np
from PIL import _webp

from boxwright.heap import Heap
from boxwright.pictures import Picture, decode
from boxwright.refusal import RefusalError
from boxwright.runner.decoder_processes import MAPPED_BYTES, MOST_MESSAGE_BYTES, Answer, Order
from boxwright_client.picture_files import plain_png_shape, plain_webp_size
from boxwright_client.pixel_values import Bands, Pixels, to_rgb

# They give way to the work that every other picture needs.
_NICENESS = 10
# After a larger picture, a process gives its spare memory back.
_USUAL_PIXELS = 4_000_000
_PNG_MODES = {1: "mono", 3: "rgb", 4: "rgba"}
_UPRIGHT = 1
# imagecodecs forgives a JPEG that runs past its end. This second start, beyond any segment's reach, stops it.
_JPEG_BACKSTOP = bytes(1 << 16) + b"\xff\xd8"

# Pillow's libwebp is quicker than OpenCV's, but Pillow itself would copy the pixels several times.
_decode_webp = ctypes.CDLL(_webp.__file__).WebPDecodeRGBInto
_decode_webp.argtypes = ctypes.c_char_p, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_decode_webp.restype = ctypes.c_void_p


def main() -> None:
    count, most_seconds, descriptor = map(int, sys.argv[1:])
    link = socket.socket(fileno=descriptor)
    for number in (signal.SIGINT, signal.SIGTERM):  # they end with the runner, which first drains
        signal.signal(number, signal.SIG_IGN)
    cv2.setNumThreads(1)
    imagecodecs.jpeg8_version()  # it loads on first use
    os.nice(_NICENESS)
    pixels = mmap.mmap(socket.recv_fds(link, 1, 1)[1][0], MAPPED_BYTES)
    children = set()
    for _ in range(count):
        if (child := os.fork()) == 0:
            try:
                _decode_files(link, pixels, most_seconds)
            except ConnectionError:
                pass
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        children.add(child)
    for child in children - {os.wait()[0]}:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    os._exit(0)


def _decode_files(link: socket.socket, pixels: mmap.mmap, most_seconds: int) -> None:
    """Until the runner has gone."""
    heap = Heap()
    while (received := socket.recv_fds(link, MOST_MESSAGE_BYTES, 1))[1]:
        order, (file,) = Order(*pickle.loads(received[0])), received[1]
        began = time.monotonic()
        signal.alarm(most_seconds)
        try:
            answer = Answer(order.token, shape=_decode(order, file, pixels))
        except RefusalError as refusal:
            answer = Answer(order.token, refusal=(refusal.cause, str(refusal)))
        signal.alarm(0)
        os.close(file)
        link.send(pickle.dumps(tuple(answer._replace(seconds=time.monotonic() - began))))
        if order.picture.pixel_count > _USUAL_PIXELS:
            heap.release_if_grown()


def _decode(order: Order, file: int, pixels: mmap.mmap) -> tuple[int, ...]:
    content, picture = os.pread(file, order.stop - order.start, order.start), order.picture
    room: Pixels = np.ndarray(3 * picture.pixel_count, np.uint8, pixels, order.pixels_at)
    if (decoded := decode_quickly(content, picture, room)) is None:
        decoded = decode(picture._replace(content=content))
    if decoded.size > room.size:
        raise RefusalError("corrupt", "the image does not decode to the size in its header")
    room[: decoded.size] = decoded.ravel()  # which copies nothing if they are there already
    return decoded.shape


def decode_quickly(content: bytes, picture: Picture, room: Pixels) -> Pixels | None:
    """What `decode` gives, in the flat `room` if the library allows. None for a rare or damaged file.

    docs/validation.md#other-formats has the measurements.
    """
    with suppress(BaseException):  # as a panic in Rust is
        if picture.jpeg_layout and picture.orientation == _UPRIGHT:
            pixels = room.reshape(*picture.jpeg_layout[:2], 3)
            return np.asarray(
                imagecodecs.jpeg8_decode(content + _JPEG_BACKSTOP, outcolorspace="RGB", out=pixels)
            )
        if size := plain_webp_size(content):
            is_whole = _decode_webp(content, len(content), room.ctypes.data, room.size, 3 * size[1])
            return room.reshape(*size, 3) if is_whole else None
        if shape := plain_png_shape(content):
            return _decode_png(content, *shape)
    return None


def _decode_png(content: bytes, height: int, width: int, channels: int) -> Pixels:
    """Kornia keeps Python's lock, so it is for no process that has other threads."""
    values: Pixels = kornia_rs.io.decode_image_png_u8(content, (height, width), _PNG_MODES[channels])
    if channels == 3:
        return values
    colour = cv2.cvtColor(values, cv2.COLOR_GRAY2RGB if channels == 1 else cv2.COLOR_RGBA2RGB)
    return to_rgb(Bands(colour, cv2.extractChannel(values, 3) if channels == 4 else None), None)


if __name__ == "__main__":
    main()
