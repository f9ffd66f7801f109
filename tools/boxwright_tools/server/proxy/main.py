"""One process of the proxy. A line on stdin opens its ports, and the end of stdin stops it."""

import asyncio
import logging
import resource
import sys
from pathlib import Path

import msgspec
import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError

from boxwright.cancellations import Cancellations
from boxwright_tools.server.proxy.relay import Relay
from boxwright_tools.server.proxy.upstream import Upstream

_BACKLOG = 1024
_LAST_REPLIES_S = 5


class Route(msgspec.Struct):
    host: str
    port: int
    triton_socket: str


class ProxyOptions(msgspec.Struct):
    routes: list[Route]
    max_body_bytes: int
    cancellations_file: str
    load_file: str
    ready_file: str


async def _serve(options: ProxyOptions) -> None:
    # Each client takes two sockets.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # A malformed request is answered, and is not worth a traceback in the server's log.
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    cancellations, ready_file = Cancellations(Path(options.cancellations_file)), Path(options.ready_file)
    runners, watches = [], []
    for route in options.routes:
        upstream = Upstream(route.triton_socket, Path(options.load_file))
        watches.append(asyncio.create_task(upstream.keep_clear_of_loads()))
        relay = Relay(upstream, options.max_body_bytes, cancellations, ready_file)
        # aiohttp's own inflating leaves a handler waiting after a fault in the middle of a body.
        # A handler is cancelled when its client goes, so that it can tell the model.
        server = web.Server(relay, access_log=None, auto_decompress=False, handler_cancellation=True)
        runners.append(runner := web.ServerRunner(server, shutdown_timeout=_LAST_REPLIES_S))
        await runner.setup()
        await web.TCPSite(runner, route.host, route.port, backlog=_BACKLOG, reuse_port=True).start()
    print("listening", flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await asyncio.gather(*(runner.cleanup() for runner in runners))


def _is_our_fault(record: logging.LogRecord) -> bool:
    theirs = (HttpProcessingError, web.RequestPayloadError, ConnectionError, TimeoutError)
    return not (record.exc_info and isinstance(record.exc_info[1], theirs))


if __name__ == "__main__" and (line := sys.stdin.readline()):
    uvloop.run(_serve(msgspec.json.decode(line, type=ProxyOptions)))
