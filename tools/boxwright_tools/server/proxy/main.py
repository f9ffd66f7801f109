"""One process of the proxy. A line on stdin opens its ports, and the end of stdin stops it."""

import asyncio
import logging
import sys

import aiohttp
import msgspec
from aiohttp import hdrs, web

from boxwright_tools.server.proxy.relay import Relay

_BACKLOG = 1024
_LAST_REPLIES_S = 5


class Route(msgspec.Struct):
    host: str
    port: int
    triton_port: int


class Options(msgspec.Struct):
    routes: list[Route]
    max_body_bytes: int


async def _serve(options: Options) -> None:
    # A malformed request is answered, and is not worth a traceback in the server's log.
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=[hdrs.ACCEPT, hdrs.ACCEPT_ENCODING, hdrs.USER_AGENT],
    )
    async with session:
        runners = []
        for route in options.routes:
            relay = Relay(session, route.triton_port, options.max_body_bytes)
            # aiohttp's own inflating leaves a handler waiting after a fault in the middle of a body.
            server = web.Server(relay, access_log=None, auto_decompress=False)
            runners.append(runner := web.ServerRunner(server, shutdown_timeout=_LAST_REPLIES_S))
            await runner.setup()
            await web.TCPSite(runner, route.host, route.port, backlog=_BACKLOG, reuse_port=True).start()
        print("listening", flush=True)
        await asyncio.to_thread(sys.stdin.read)
        await asyncio.gather(*(runner.cleanup() for runner in runners))


def _is_our_fault(record: logging.LogRecord) -> bool:
    theirs = (aiohttp.http.HttpProcessingError, web.RequestPayloadError, ConnectionError)
    return not (record.exc_info and isinstance(record.exc_info[1], theirs))


if __name__ == "__main__" and (line := sys.stdin.readline()):
    asyncio.run(_serve(msgspec.json.decode(line, type=Options)))
