"""Runs `watch` behind the gateway, until it is told to stop."""

import gc
import os
import signal
import socket
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from boxwright_client import Tls
from boxwright_tools.cameras.camera_routes import camera_router
from boxwright_tools.cameras.history_routes import history_router
from boxwright_tools.cameras.problems import say
from boxwright_tools.cameras.state_folder import StateFolder
from boxwright_tools.cameras.status_routes import PAGE_PATH, open_router, status_router
from boxwright_tools.cameras.watch import Watch
from boxwright_tools.web import http_server
from boxwright_tools.web.settings import GatewaySettings

# An alert passes through five threads, each of which may wait this long for Python's lock, many times over.
_SWITCH_S = 0.001


def run_watch(
    file: Path,
    state: Path,
    listener: socket.socket,
    gateway: GatewaySettings,
    url: str,
    timeout_s: float,
    tls: Tls | None,
) -> None:
    os.umask(0o077)  # for everything that it and its workers write
    # Uvicorn raises a signal again when it has stopped, which would skip the last writes.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = StateFolder(state)
    with folder.held():
        watch, link = Watch(file, folder, url, timeout_s, tls), http_server.page_url(listener) + PAGE_PATH
        if gateway.api_key is None:
            gateway = replace(gateway, api_key=folder.api_key())
            link += f"#key={gateway.api_key}"  # a browser sends no server what follows the #

        def is_stopping() -> bool:
            return server.should_exit

        def stop() -> None:
            server.should_exit = True

        routers = [
            camera_router(watch, is_stopping),
            history_router(watch, is_stopping),
            status_router(watch),
        ]
        client = http_server.connect(url, timeout_s, tls)
        server = http_server.make_server(client, gateway, routers, [open_router(watch)])
        sys.setswitchinterval(_SWITCH_S)
        gc.freeze()  # spares each full collection the walk over everything that start-up made
        with suppress(KeyboardInterrupt), watch.running(on_failure=stop):
            say(f"the history is in {folder.path}")
            say(f"ready: open {link}")
            server.run([listener])
    if watch.failure:
        raise watch.failure
