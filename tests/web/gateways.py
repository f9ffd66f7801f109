"""Gateways in this process, and the models and pictures that they are tried with."""

import io
import threading
from contextlib import contextmanager

import urllib3
from msgspec.structs import replace
from PIL import Image

from boxwright_tools.repository.prepared_model import Prepared
from boxwright_tools.web import http_server
from boxwright_tools.web.settings import GatewaySettings
from tests.support.graphs import blob_picture

HTML_LABEL = "<img src=x onerror=alert(1)>"
# For red, green and blue.
ODD_LABELS = (HTML_LABEL, 'it\'s "a, b"=c & $HOME+\\', "猫")
RED, GREEN = (32, 64, 96, 160), (160, 96, 224, 176)
WIDTH, HEIGHT = 256, 192


def photo(image_format="PNG", turn=None, **options):
    """Red scores 1 and green 0.6."""
    picture = Image.fromarray(blob_picture(HEIGHT, WIDTH, (RED, (255, 0, 0)), (GREEN, (0, 153, 0))))
    file = io.BytesIO()
    (picture if turn is None else picture.transpose(turn)).save(file, image_format, **options)
    return file.getvalue()


def relabelled(prepared, labels):
    detector = replace(prepared.manifest.detector, labels=labels)
    return Prepared(replace(prepared.manifest, model=detector), prepared.graphs)


class Gateway:
    def __init__(self, listener):
        self.port = listener.getsockname()[1]
        self.url = http_server.page_url(listener)

    def get(self, path, method="GET", **options):
        return urllib3.request(method, self.url + path, retries=False, timeout=60, **options)

    def post(self, path, body=None, content_type="image/png", headers=None, **options):
        typed = {"Content-Type": content_type} if body is not None else {}
        return self.get(path, "POST", body=body, headers=typed | (headers or {}), **options)


@contextmanager
def running_gateway(url, timeout_s=60, routers=(), **settings):
    server = http_server.make_server(
        http_server.connect(url, timeout_s), GatewaySettings(**settings), routers
    )
    with http_server.listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Gateway(listener)
        finally:
            server.should_exit = True
            thread.join()
