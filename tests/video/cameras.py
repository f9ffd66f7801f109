"""Cameras on loopback that show numbered frames, and that can freeze, stop and return."""

import base64
import itertools
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer

import av
import yaml

from boxwright_tools.server.supervisor import free_ports
from tests.clients.scenes import encoded
from tests.support.graphs import blob_picture
from tests.support.programs import in_background, is_listening, require
from tests.video.clips import ORANGE, RATE, add_encoder, box_of

USER, PASSWORD = "viewer", "s3cret-pw"
_SIZE = (96, 128)


class Camera:
    """Its frames are numbered by the clock, so a frame's number tells its age."""

    def __init__(self):
        self.url = None
        self.is_frozen = self.is_off = False
        self._started = time.monotonic()

    @property
    def number(self):
        return int((time.monotonic() - self._started) * RATE)

    def age_of(self, number):
        return (self.number - number) % 400 / RATE

    def frames(self):
        """Until it is turned off."""
        for number in itertools.count(self.number):
            time.sleep(max(0, self._started + number / RATE - time.monotonic()))
            if self.is_off:
                return
            if not self.is_frozen:
                yield number, blob_picture(*_SIZE, (box_of(number), ORANGE))


@contextmanager
def _http_server(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def mjpeg_camera():
    camera = Camera()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if (
                self.headers["Authorization"]
                != "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
            ):
                self.send_response(401)
                self.send_header("WWW-Authenticate", 'Basic realm="camera"')
                return self.end_headers()
            if camera.is_off:
                return self.send_error(503)
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            with suppress(OSError):
                for _, pixels in camera.frames():
                    jpeg = encoded(pixels, "JPEG", quality=95)
                    part = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n"
                    self.wfile.write(part % (len(jpeg), jpeg))
            return None

        def log_message(self, *_):
            pass

    with _http_server(Handler) as address:
        camera.url = f"http://{USER}:{PASSWORD}@{address}/video"
        try:
            yield camera
        finally:
            camera.is_off = True


class _QuietFiles(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def file_server(folder):
    return _http_server(partial(_QuietFiles, directory=folder))


@contextmanager
def hls_camera(folder):
    options = {"hls_time": "0.8", "hls_flags": "delete_segments+temp_file"}
    with _publishing(str(folder / "live.m3u8"), "hls", options) as camera, file_server(folder) as address:
        camera.url = f"http://{address}/live.m3u8"
        yield camera


@contextmanager
def relay(folder):
    """mediamtx. It gives a function that makes a camera from a scheme, rtsp or rtmp."""
    ports = dict(zip(("rtsp", "rtmp"), free_ports(2), strict=True))
    config = {
        **dict.fromkeys(("hls", "webrtc", "srt"), False),
        **{f"{scheme}Address": f"127.0.0.1:{port}" for scheme, port in ports.items()},
        "rtspTransports": ["tcp"],
        "readTimeout": "60s",
        "authInternalUsers": [
            {"user": "any", "permissions": [{"action": "publish"}]},
            {"user": USER, "pass": PASSWORD, "permissions": [{"action": "read"}]},
        ],
        "paths": {"all_others": {}},
    }
    (path := folder / "mediamtx.yml").write_text(yaml.safe_dump(config))
    names = itertools.count()

    @contextmanager
    def camera_of(scheme, **encoder):
        name = f"live/camera{next(names)}"
        address = f"127.0.0.1:{ports[scheme]}/{name}"
        muxer = ("rtsp", {"rtsp_transport": "tcp"}) if scheme == "rtsp" else ("flv", {})
        with _publishing(f"{scheme}://{address}", *muxer, **encoder) as camera:
            is_rtsp = scheme == "rtsp"
            camera.url = (
                f"rtsp://{USER}:{PASSWORD}@{address}"
                if is_rtsp
                else f"rtmp://{address}?user={USER}&pass={PASSWORD}"
            )
            yield camera

    command = [require("mediamtx"), path]
    with in_background(
        command, lambda: all(map(is_listening, ports.values())), stdout=subprocess.DEVNULL, cwd=folder
    ):
        yield camera_of


@contextmanager
def _publishing(target, container_format, options, **encoder):
    camera, is_done = Camera(), threading.Event()

    def publish():
        while not is_done.wait(0.05):
            if not camera.is_off:
                with av.open(target, "w", container_format, options) as container:
                    quick = {} if encoder.get("b_frames") else {"tune": "zerolatency"}
                    stream, first = add_encoder(container, _SIZE, options=quick, **encoder), None
                    for number, pixels in camera.frames():
                        first = number if first is None else first
                        frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
                        frame.pts, frame.time_base = number - first, Fraction(1, RATE)
                        container.mux(stream.encode(frame))

    (thread := threading.Thread(target=publish, daemon=True)).start()
    try:
        yield camera
    finally:
        is_done.set()
        camera.is_off = True
        thread.join()
