"""Connections to one of Triton's HTTP ports.

aiohttp's client would cost a small model over a quarter of its throughput. Little of it is needed:
Triton is the only peer, and gives the length of every reply that the proxy asks for.
"""

import asyncio
from collections.abc import Iterable
from typing import NamedTuple

_Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]
# A body up to this size is joined to its head, which saves Triton a wake-up.
_ONE_WRITE_BYTES = 1 << 20


class UnreachableError(Exception):
    pass


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]  # without Content-Length
    body: bytes


class Upstream:
    def __init__(self, port: int) -> None:
        self._port = port
        self._idle: list[_Connection] = []

    async def send(
        self, method: str, path: str, headers: Iterable[tuple[str, str]], body: bytes = b""
    ) -> Reply:
        """The path and the headers must be printable ASCII."""
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers)
        head = (
            f"{method} {path} HTTP/1.1\r\nHost: triton\r\n{lines}Content-Length: {len(body)}\r\n\r\n".encode()
        )
        try:
            reader, writer = await self._connection()
            try:
                for part in [head + body] if len(body) <= _ONE_WRITE_BYTES else [head, body]:
                    writer.write(part)
                reply = await _read_reply(reader)
            except BaseException:
                writer.close()
                raise
        except (OSError, asyncio.IncompleteReadError) as error:
            raise UnreachableError from error
        self._idle.append((reader, writer))
        return reply

    async def _connection(self) -> _Connection:
        while self._idle:
            reader, writer = self._idle.pop()
            if not (reader.at_eof() or writer.is_closing()):
                return reader, writer
            writer.close()
        return await asyncio.open_connection("127.0.0.1", self._port)


async def _read_reply(reader: asyncio.StreamReader) -> Reply:
    first, *lines = (await reader.readuntil(b"\r\n\r\n"))[:-4].decode("latin-1").split("\r\n")
    headers = dict(line.partition(": ")[::2] for line in lines)
    body = await reader.readexactly(int(headers.pop("Content-Length", 0)))
    return Reply(int(first.split()[1]), headers, body)
