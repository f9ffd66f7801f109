"""Small videos of numbered frames, and an RTSP camera on loopback that plays one."""

import socket
import struct
import threading
import time
from contextlib import contextmanager, suppress

import cv2

from tests.clients.scenes import numbered_frame

_PACKET_BYTES = 7 * 188
_DESCRIPTION = (
    "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=test\r\nt=0 0\r\nm=video 0 RTP/AVP 33\r\na=control:track\r\n"
)


def write_video(path, frames, codec="mp4v"):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), 25, (128, 128))
    for number in range(frames):
        writer.write(numbered_frame(2 * number)[..., ::-1].copy())
    writer.release()


def read_video(path):
    capture, frames = cv2.VideoCapture(str(path)), []
    while (frame := capture.read()[1]) is not None:
        frames.append(frame)
    return frames, capture.get(cv2.CAP_PROP_FPS)


@contextmanager
def rtsp_camera(stream, seconds):
    """Plays an MPEG transport stream once, over `seconds`, to one viewer. Gives its HOST:PORT."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=_serve, args=(listener, stream, seconds), daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def _serve(listener, stream, seconds):
    with suppress(OSError), listener.accept()[0] as viewer, viewer.makefile("rb") as requests:
        while _answer(viewer, requests) != "PLAY":
            pass
        starts = range(0, len(stream), _PACKET_BYTES)
        for number, start in enumerate(starts):
            packet = (
                struct.pack(">BBHII", 0x80, 33, number, number * 3600, 1) + stream[start:][:_PACKET_BYTES]
            )
            viewer.sendall(struct.pack(">cBH", b"$", 0, len(packet)) + packet)
            time.sleep(seconds / len(starts))


def _answer(viewer, requests):
    method = requests.readline().decode().partition(" ")[0]
    headers = {}
    while line := requests.readline().decode().strip():
        name, _, value = line.partition(": ")
        headers[name] = value
    body = _DESCRIPTION if method == "DESCRIBE" else ""
    is_udp = method == "SETUP" and "TCP" not in headers["Transport"]
    reply = [
        "RTSP/1.0 461 Unsupported Transport" if is_udp else "RTSP/1.0 200 OK",
        f"CSeq: {headers['CSeq']}",
        "Session: 1",
        "Transport: RTP/AVP/TCP;unicast;interleaved=0-1",
        f"Content-Length: {len(body)}",
    ]
    viewer.sendall(("\r\n".join(reply) + "\r\n\r\n" + body).encode())
    return method
