"""Connections to one of Triton's HTTP sockets.

aiohttp's client would cost a small model over a quarter of its throughput. Little of it is needed:
Triton is the only peer, and gives the length of every reply that the proxy asks for.
"""

import asyncio
from collections.abc import Iterable
from typing import NamedTuple, cast


class UnreachableError(Exception):
    pass


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]  # without Content-Length
    body: bytes


class _Connection(asyncio.Protocol):
    """One request at a time. asyncio's streams would wake the handler once more for each."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._received = bytearray()
        self._head: tuple[int, dict[str, str]] | None = None
        self._length = 0
        self._reply: asyncio.Future[Reply] | None = None

    def exchange(self, parts: Iterable[bytes]) -> asyncio.Future[Reply]:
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
            self._reply.set_result(Reply(*self._head, bytes(self._received)))
            self._received, self._head, self._reply = bytearray(), None, None

    def connection_lost(self, error: Exception | None) -> None:
        if self._reply and not self._reply.done():
            self._reply.set_exception(UnreachableError())


class Upstream:
    def __init__(self, path: str) -> None:
        self._path = path
        self._idle: list[_Connection] = []

    async def send(self, method: str, path: str, headers: str, body: bytes = b"") -> Reply:
        """The path and the lines of `headers` must be printable ASCII."""
        head = f"{method} {path} HTTP/1.1\r\nHost: triton\r\n{headers}Content-Length: {len(body)}\r\n\r\n"
        connection = await self._connection()
        try:
            reply = await connection.exchange([head.encode(), body])
        except BaseException:
            connection.transport.close()
            raise
        self._idle.append(connection)
        return reply

    async def _connection(self) -> _Connection:
        while self._idle:
            if not (connection := self._idle.pop()).transport.is_closing():
                return connection
        loop = asyncio.get_running_loop()
        try:
            _, connection = await loop.create_unix_connection(_Connection, self._path)
        except OSError as error:
            raise UnreachableError from error
        return connection
