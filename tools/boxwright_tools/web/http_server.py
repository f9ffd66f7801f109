"""The gateway's socket, and Uvicorn on it."""

import ipaddress
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import uvicorn
from fastapi import APIRouter
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from boxwright_client import AsyncClient, BoxwrightError, Tls
from boxwright_client.drawing import missing_characters
from boxwright_client.session import DEFAULT_TIMEOUT_S
from boxwright_tools.console import log
from boxwright_tools.web.app import make_app
from boxwright_tools.web.settings import API_KEY_VARIABLE, GatewaySettings
from boxwright_tools.web.workers import FirstServer

# These take about 0.3 s. By default the client waits out a restart, but a web caller expects a prompt 503.
_RETRIES = 10
_DRAIN_S = 10
_MOST_HEAD_BYTES = 1 << 20


class _BoundedHttp(HttpToolsProtocol):
    """Uvicorn's quicker HTTP parser, with the limit on the size of a request's headers that it lacks."""

    _in_head = True
    _head_bytes = 0

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data) if self._in_head else 0
        super().data_received(data)
        if self._head_bytes > _MOST_HEAD_BYTES:
            self.transport.close()

    def on_headers_complete(self) -> None:
        self._in_head, self._head_bytes = False, 0
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._in_head = True
        super().on_message_complete()


def connect(url: str, timeout_s: float = DEFAULT_TIMEOUT_S, tls: Tls | None = None) -> AsyncClient:
    return AsyncClient(url, timeout_s=timeout_s, retries=_RETRIES, tls=tls, retry_overload=False)


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0]
        raise BoxwrightError(f"cannot listen on {host}:{port} ({cause}): choose another --port") from error


def page_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = "::1" if ":" in host else "127.0.0.1"
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/"


def make_server(
    client: AsyncClient,
    settings: GatewaySettings,
    routers: Sequence[APIRouter] = (),
    open_routers: Sequence[APIRouter] = (),
) -> uvicorn.Server:
    """A gateway in this process alone, for a caller that adds routes and runs it."""
    missing_characters("", settings.font)  # so that a bad font stops the start, rather than a request
    config = uvicorn.Config(
        make_app(client, settings, routers, open_routers),
        http=_BoundedHttp,
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=_DRAIN_S,
    )
    return uvicorn.Server(config)


def serve(
    listener: socket.socket,
    make_client: Callable[[], AsyncClient],
    settings: GatewaySettings,
    query: str = "",
) -> None:
    """Returns after Ctrl-C or SIGTERM, once the requests under way have their answers."""
    if settings.api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        log.print(f"warning: anyone who can reach this port can use the models; set {API_KEY_VARIABLE}")
    # Uvicorn raises the signal again when it has stopped, which would skip the caller's cleaning up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    configure = partial(_configure, make_client, settings)
    with suppress(KeyboardInterrupt), FirstServer(configure, listener, settings.workers) as server:
        log.print(f"ready: open {page_url(listener)}{query}")
        server.run()


def _configure(make_client: Callable[[], AsyncClient], settings: GatewaySettings) -> uvicorn.Config:
    return make_server(make_client(), settings).config
