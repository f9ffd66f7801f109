"""Cameras on loopback that show numbered frames, and that can freeze, stop and return."""

import base64
import hashlib
import itertools
import ssl
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import partial
from http.client import parse_headers
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from socketserver import StreamRequestHandler

import av
import yaml

from boxwright_tools.server.supervisor import free_ports
from tests.clients.scenes import encoded
from tests.support.graphs import blob_picture
from tests.support.programs import in_background, is_listening, require
from tests.support.waiting import wait_until
from tests.video.clips import ORANGE, RATE, add_encoder, box_of

USER, PASSWORD = "viewer", "s3cret-pw"
_SIZE = (96, 128)


class Camera:
    """Its frames are numbered by the clock, so a frame's number tells its age."""

    def __init__(self):
        self.url = None
        self.is_frozen = self.is_off = False
        self.scene = lambda number: [(box_of(number), ORANGE)]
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
                yield number, blob_picture(*_SIZE, *self.scene(number))


@contextmanager
def _http_server(handler, certificate=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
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


def file_server(folder, certificate=None):
    return _http_server(partial(_QuietFiles, directory=folder), certificate)


@contextmanager
def refusing_recorder(*challenges):
    """An RTSP device that refuses every login. It gives its address, and a list of the logins so far."""
    logins = []

    class Handler(StreamRequestHandler):
        def handle(self):
            while self.rfile.readline():
                headers = parse_headers(self.rfile)
                logins.extend(headers.get_all("Authorization", []))
                offers = "".join(f"WWW-Authenticate: {each}\r\n" for each in challenges)
                self.wfile.write(
                    f"RTSP/1.0 401 Unauthorized\r\nCSeq: {headers['CSeq']}\r\n{offers}\r\n".encode()
                )

    with _http_server(Handler) as address:
        yield address, logins


@contextmanager
def hls_camera(folder):
    options = {"hls_time": "0.8", "hls_flags": "delete_segments+temp_file"}
    with _publishing(str(folder / "live.m3u8"), "hls", options) as camera, file_server(folder) as address:
        camera.url = f"http://{address}/live.m3u8"
        yield camera


@contextmanager
def relay(folder, logins=(), certificate=None, **settings):
    """mediamtx. It gives a function that makes a camera from a scheme: rtsp, rtmp or rtsps.

    `logins` are further users with their passwords, and `certificate` is a PEM file with its key's.
    """
    schemes = ("rtsp", "rtmp", "rtsps") if certificate else ("rtsp", "rtmp")
    ports = dict(zip(schemes, free_ports(len(schemes)), strict=True))
    if certificate:
        settings |= {
            "rtspEncryption": "optional",
            "rtspServerCert": str(certificate[0]),
            "rtspServerKey": str(certificate[1]),
        }
    config = {
        **dict.fromkeys(("hls", "webrtc", "srt"), False),
        **{f"{scheme}Address": f"127.0.0.1:{port}" for scheme, port in ports.items()},
        "rtspTransports": ["tcp"],
        "readTimeout": "60s",
        "authInternalUsers": [
            {"user": "any", "permissions": [{"action": "publish"}]},
            *(
                {"user": user, "pass": _hashed(password), "permissions": [{"action": "read"}]}
                for user, password in [(USER, PASSWORD), *logins]
            ),
        ],
        "paths": {"all_others": {}},
        **settings,
    }
    (path := folder / "mediamtx.yml").write_text(yaml.safe_dump(config))
    names = itertools.count()

    @contextmanager
    def camera_of(scheme, **encoder):
        name = f"live/camera{next(names)}"
        address = f"127.0.0.1:{ports[scheme]}/{name}"
        is_rtsp = scheme != "rtmp"
        muxer = ("rtsp", {"rtsp_transport": "tcp"}) if is_rtsp else ("flv", {})
        target = f"rtsp://127.0.0.1:{ports['rtsp']}/{name}" if is_rtsp else f"rtmp://{address}"
        with _publishing(target, *muxer, **encoder) as camera:
            camera.url = (
                f"{scheme}://{USER}:{PASSWORD}@{address}"
                if is_rtsp
                else f"rtmp://{address}?user={USER}&pass={PASSWORD}"
            )
            yield camera

    command = [require("mediamtx"), path]
    with in_background(
        command, lambda: all(map(is_listening, ports.values())), stdout=subprocess.DEVNULL, cwd=folder
    ):
        yield camera_of


def _hashed(password):
    """mediamtx takes few signs in a plain password."""
    return "sha256:" + base64.b64encode(hashlib.sha256(password.encode()).digest()).decode()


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


def wait_until_playing(url):
    def is_playing():
        with (
            suppress(av.FFmpegError),
            av.open(url, options={"tls_verify": "0", "rtsp_transport": "tcp", "analyzeduration": "1"}),
        ):
            return True
        return False

    wait_until(is_playing)
