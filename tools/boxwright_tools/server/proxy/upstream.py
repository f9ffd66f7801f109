"""Connections to one of Triton's HTTP sockets.

aiohttp's client would cost a small model over a quarter of its throughput. Little of it is needed:
Triton is the only peer, and gives the length of every reply that the proxy asks for.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, cast

_PATIENCE_S = 1.0
# The most time from when `serve` touches the load file until Triton has begun the load.
_LOAD_START_S = 0.5


class UnreachableError(Exception):
    pass


class _BlockedError(Exception):
    pass


class UpstreamReply(NamedTuple):
    status: int
    headers: dict[str, str]  # without Content-Length
    body: bytes


class _TritonConnection(asyncio.Protocol):
    """One request at a time. asyncio's streams would wake the handler once more for each."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.made_at = time.time()
        self._received = bytearray()
        self._head: tuple[int, dict[str, str]] | None = None
        self._length = 0
        self._reply: asyncio.Future[UpstreamReply] | None = None

    def exchange(self, parts: Iterable[bytes]) -> asyncio.Future[UpstreamReply]:
        if self.transport.is_closing():
            raise UnreachableError
        self._reply = asyncio.get_running_loop().create_future()
        self.transport.writelines(parts)
        return self._reply

    def data_received(self, data: bytes) -> None:
        self._received += data
        if self._head is None:
            if (end := self._received.find(b"\r\n\r\n")) < 0:
                return
            first, *lines = self._received[:end].decode("latin-1").split("\r\n")
            headers = dict(line.partition(": ")[::2] for line in lines)
            self._length = int(headers.pop("Content-Length", 0))
            self._head = int(first.split()[1]), headers
            del self._received[: end + 4]
        if len(self._received) >= self._length and self._reply and not self._reply.done():
            self._reply.set_result(UpstreamReply(*self._head, bytes(self._received)))
            self._received, self._head, self._reply = bytearray(), None, None

    def connection_lost(self, error: Exception | None) -> None:
        self.fail(UnreachableError())

    def fail(self, error: Exception) -> None:
        if self._reply and not self._reply.done():
            self._reply.set_exception(error)


class Upstream:
    """Sends requests to Triton, and sends again those that a load has blocked.

    A load over HTTP blocks one of Triton's threads, and all of its connections, maybe for minutes. That
    thread takes no new ones, so only connections older than `load_file` can be blocked.
    """

    def __init__(self, path: str, load_file: Path) -> None:
        self._path = path
        self._load_file = load_file
        self._idle: list[_TritonConnection] = []
        self._waiting: dict[_TritonConnection, tuple[float, Callable[[], bool]]] = {}

    async def send(
        self, method: str, path: str, headers: str, body: bytes, can_repeat: Callable[[], bool]
    ) -> UpstreamReply:
        """The path and the lines of `headers` must be printable ASCII."""
        head = f"{method} {path} HTTP/1.1\r\nHost: triton\r\n{headers}Content-Length: {len(body)}\r\n\r\n"
        while True:
            connection = await self._connection()
            self._waiting[connection] = time.time(), can_repeat
            try:
                reply = await connection.exchange([head.encode(), body])
            except _BlockedError:
                connection.transport.close()
            except BaseException:
                connection.transport.close()
                raise
            else:
                self._idle.append(connection)
                return reply
            finally:
                del self._waiting[connection]

    async def keep_clear_of_loads(self) -> None:
        """Closes the connections that a load may have blocked. It runs until it is cancelled."""
        while True:
            await asyncio.sleep(_PATIENCE_S / 4)
            try:
                safe_from = self._load_file.stat().st_mtime + _LOAD_START_S
            except FileNotFoundError:  # there has been none
                continue
            for connection in self._idle:
                if connection.made_at < safe_from:
                    connection.transport.close()
            for connection, (sent_at, can_repeat) in self._waiting.items():
                if connection.made_at < safe_from and time.time() > sent_at + _PATIENCE_S and can_repeat():
                    connection.fail(_BlockedError())

    async def _connection(self) -> _TritonConnection:
        while self._idle:
            if not (connection := self._idle.pop()).transport.is_closing():
                return connection
        loop = asyncio.get_running_loop()
        try:
            _, connection = await loop.create_unix_connection(_TritonConnection, self._path)
        except OSError as error:
            raise UnreachableError from error
        return connection
