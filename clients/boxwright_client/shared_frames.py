"""Hands raw frames to a server on the same host through system shared memory."""

import os
import tempfile
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from boxwright_client.errors import BoxwrightError, RequestTimeoutError, ServerError, ServerUnavailableError
from boxwright_client.transport import Call, InputTensor, Query, Reply, Transport

_FOLDER = "/dev/shm"
_UNREGISTER_TIMEOUT_S = 1.0


class _SharedMemoryRegion(NamedTuple):
    name: str
    byte_size: int
    file: BinaryIO


class SharedFrames:
    """A pool of registered regions, one for each request in flight."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._idle: deque[_SharedMemoryRegion] = deque()

    def infer(self, query: Query, tensor: InputTensor, call: Call) -> Reply:
        region = self._take(tensor.byte_size, call)
        try:
            os.pwritev(region.file.fileno(), tensor.parts, 0)
            reply = self._transport.infer(query, tensor._replace(region=region.name), call)
        except BaseException as error:
            # The server may still be reading it.
            self._discard(region)
            if region.name in str(error):
                self.close()
                raise ServerUnavailableError("it has restarted, and lost the shared memory") from error
            raise
        self._idle.append(region)
        return reply

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._discard(self._idle.pop())

    def _take(self, byte_size: int, call: Call) -> _SharedMemoryRegion:
        with suppress(IndexError):
            region = self._idle.pop()
            if region.byte_size >= byte_size:
                return region
            self._discard(region)
        try:
            return self._register(byte_size, call)
        except (ServerUnavailableError, RequestTimeoutError):
            raise
        except (BoxwrightError, OSError) as error:
            raise ServerError(
                f"cannot use shared memory ({error}). It needs `boxwright serve --allow-shared-memory`, "
                f"run by this user on this host, and room in {_FOLDER}"
            ) from error

    def _register(self, byte_size: int, call: Call) -> _SharedMemoryRegion:
        # The name goes once the server has opened it, so that not even a killed client leaves a file behind.
        with tempfile.NamedTemporaryFile(dir=_FOLDER, prefix="boxwright_frame_") as named:
            os.posix_fallocate(named.fileno(), 0, byte_size)
            path = Path(named.name)
            self._transport.register_region(path.name, byte_size, call)
            return _SharedMemoryRegion(path.name, byte_size, path.open("r+b"))

    def _discard(self, region: _SharedMemoryRegion) -> None:
        region.file.close()
        with suppress(BoxwrightError):
            self._transport.unregister_region(region.name, Call(_UNREGISTER_TIMEOUT_S, cancellable=False))
