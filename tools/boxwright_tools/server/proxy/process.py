"""Starts the proxy's processes, replaces those that die or are stopped, and stops them."""

import json
import os
import select
import socket
import subprocess
import sys
from collections.abc import Callable, Collection
from contextlib import suppress

import psutil

from boxwright.sizing import cores
from boxwright_client.errors import BoxwrightError
from boxwright_tools.server.guard.library import cancellations_file
from boxwright_tools.server.process_health import StoppedWatch, describe_exit
from boxwright_tools.server.run_folder import RunFolder
from boxwright_tools.server.settings import HTTP_ENDPOINTS, ServerSettings, check_port

_CORES_A_PROCESS = 4
_MOST_PROCESSES = 4
_EXIT_TIMEOUT_S = 7
_OPENING_POLL_S = 1
# By default glibc maps and unmaps asyncio's buffer for each read of a socket.
_TUNABLES = f"glibc.malloc.mmap_threshold={1 << 20}:glibc.malloc.trim_threshold={8 << 20}"
# Importing aiohttp would read the system's, for a client that the proxy never uses.
_NO_CERTIFICATES = {"SSL_CERT_FILE": os.devnull}


class _ProxyProcess(subprocess.Popen[bytes]):
    def __init__(self, folder: RunFolder) -> None:
        python_path = os.pathsep.join(filter(os.path.isabs, sys.path))
        super().__init__(
            [sys.executable, "-m", f"{__package__}.main"],
            bufsize=0,
            cwd="/",  # `-m` would import from the user's folder
            env=os.environ | {"PYTHONPATH": python_path, "GLIBC_TUNABLES": _TUNABLES} | _NO_CERTIFICATES,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[folder.descriptor],
            start_new_session=True,  # Ctrl-C must reach `serve` alone, so that it can drain first
        )
        self.stopped = StoppedWatch(psutil.Process(self.pid))


class Proxy:
    """The proxy's processes. They relay to Triton's sockets, whose names outlast its restarts."""

    def __init__(
        self, settings: ServerSettings, folder: RunFolder, max_body_bytes: int, say: Callable[[str], None]
    ) -> None:
        self._settings = settings
        self._folder = folder
        self._say = say
        self._max_body_bytes = max_body_bytes
        self._is_open = False
        count = 0 if settings.is_private else min(max(cores() // _CORES_A_PROCESS, 1), _MOST_PROCESSES)
        # They import while Triton loads.
        self._children = [_ProxyProcess(folder) for _ in range(count)]

    def __enter__(self) -> "Proxy":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Stops the processes, once they have sent the replies that are under way."""
        children, self._children = self._children, []
        _stop(children)

    def keep_open(self) -> None:
        """Opens the ports at the first call. Later calls replace dead or stopped processes."""
        if self._children and not self._is_open:
            # Our processes share the ports, and would as readily share them with another `serve`'s.
            for endpoint in HTTP_ENDPOINTS:
                check_port(self._settings, endpoint)
            for child in self._children:
                self._open(child)
            self._is_open = True
        for index, child in enumerate(self._children):
            if child.stopped.is_overdue():
                self._say("the HTTP proxy has been stopped; starting it again")
                child.kill()
            elif child.poll() is not None:
                self._say(f"the HTTP proxy {describe_exit(child.returncode)}; starting it again")
            else:
                continue
            _stop([child])
            self._children[index] = _ProxyProcess(self._folder)
            self._open(self._children[index])

    def _open(self, child: _ProxyProcess) -> None:
        assert child.stdin is not None and child.stdout is not None
        routes = []
        for endpoint in HTTP_ENDPOINTS:
            host, port = self._settings.endpoints[endpoint]
            triton_socket = self._folder.socket(endpoint)
            routes.append({"host": socket.gethostbyname(host), "port": port, "triton_socket": triton_socket})
        options = {
            "routes": routes,
            "max_body_bytes": self._max_body_bytes,
            "cancellations_file": str(cancellations_file(self._folder.backends)),
            "load_file": str(self._folder.load_file),
            "ready_file": str(self._folder.ready_file),
        }
        with suppress(BrokenPipeError):
            child.stdin.write(json.dumps(options).encode() + b"\n")
        while not select.select([child.stdout], [], [], _OPENING_POLL_S)[0]:
            child.stopped.resume()
        if not child.stdout.readline():
            raise BoxwrightError(f"the HTTP proxy {describe_exit(child.wait())} as it started")


def _stop(children: Collection[_ProxyProcess]) -> None:
    for child in children:
        assert child.stdin is not None
        child.stdin.close()
        child.stopped.resume()
    for child in children:
        with child:
            with suppress(subprocess.TimeoutExpired):
                child.wait(_EXIT_TIMEOUT_S)
            child.kill()
