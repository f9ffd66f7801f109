"""Starts the proxy's processes, replaces those that die, and stops them."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress

from boxwright_client.errors import BoxwrightError
from boxwright_tools.server.exit_status import describe_exit
from boxwright_tools.server.settings import LOOPBACK, Settings, check_port

ENDPOINTS = ("http", "metrics")
_CORES_A_PROCESS = 4
_MOST_PROCESSES = 4
_EXIT_TIMEOUT_S = 7
# By default glibc maps and unmaps asyncio's buffer for each read of a socket.
_TUNABLES = f"glibc.malloc.mmap_threshold={1 << 20}:glibc.malloc.trim_threshold={8 << 20}"
# Importing aiohttp would read the system's, for a client that the proxy never uses.
_NO_CERTIFICATES = {"SSL_CERT_FILE": os.devnull}


class Proxy:
    """A context manager. Triton is to listen on loopback at `triton_ports`, which outlast its restarts."""

    def __init__(self, settings: Settings, max_body_bytes: int, say: Callable[[str], None]) -> None:
        self._settings = settings
        self._say = say
        self._stack = ExitStack()
        self.triton_ports = {endpoint: self._reserve_port() for endpoint in ENDPOINTS}
        self._max_body_bytes = max_body_bytes
        self._is_open = False
        count = min(max(len(os.sched_getaffinity(0)) // _CORES_A_PROCESS, 1), _MOST_PROCESSES)
        # They import while Triton loads.
        self._children = [_start() for _ in range(count)]

    def __enter__(self) -> "Proxy":
        return self

    def __exit__(self, *exception: object) -> None:
        with self._stack:
            self.stop()

    def stop(self) -> None:
        """Replies that are on their way still arrive."""
        children, self._children = self._children, []
        _stop(children)

    def keep_open(self) -> None:
        """The first call opens the ports."""
        if not self._is_open:
            # Our processes share the ports, and would as readily share them with another `serve`'s.
            for endpoint in ENDPOINTS:
                check_port(self._settings, endpoint)
            for child in self._children:
                self._open(child)
            self._is_open = True
        for index, child in enumerate(self._children):
            if child.poll() is not None:
                self._say(f"the HTTP proxy {describe_exit(child.returncode)}; starting it again")
                _stop([child])
                self._children[index] = _start()
                self._open(self._children[index])

    def _reserve_port(self) -> int:
        """Bound but not listening, so Triton can bind it too, and no outgoing connection is given it."""
        holder = self._stack.enter_context(socket.socket())
        holder.bind((LOOPBACK, 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        port = int(holder.getsockname()[1])
        is_public = any(port == public for _, public in self._settings.endpoints.values())
        return self._reserve_port() if is_public else port

    def _open(self, child: "subprocess.Popen[bytes]") -> None:
        assert child.stdin is not None and child.stdout is not None
        routes = []
        for endpoint, triton_port in self.triton_ports.items():
            host, port = self._settings.endpoints[endpoint]
            routes.append({"host": socket.gethostbyname(host), "port": port, "triton_port": triton_port})
        options = {"routes": routes, "max_body_bytes": self._max_body_bytes}
        with suppress(BrokenPipeError):
            child.stdin.write(json.dumps(options).encode() + b"\n")
        if not child.stdout.readline():
            raise BoxwrightError(f"the HTTP proxy {describe_exit(child.wait())} as it started")


def _start() -> "subprocess.Popen[bytes]":
    python_path = os.pathsep.join(filter(os.path.isabs, sys.path))
    return subprocess.Popen(
        [sys.executable, "-m", f"{__package__}.main"],
        bufsize=0,
        cwd="/",  # `-m` would import from the user's folder
        env=os.environ | {"PYTHONPATH": python_path, "GLIBC_TUNABLES": _TUNABLES} | _NO_CERTIFICATES,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C must reach `serve` alone, so that it can drain first
    )


def _stop(children: Collection["subprocess.Popen[bytes]"]) -> None:
    for child in children:
        assert child.stdin is not None
        child.stdin.close()
    for child in children:
        with child:
            with suppress(subprocess.TimeoutExpired):
                child.wait(_EXIT_TIMEOUT_S)
            child.kill()
