"""The gateway in several processes, since one spends about a millisecond of its only core on each upload.

The first process accepts every connection and deals them out in turn, to itself too. If all accepted from one
socket, whichever woke first would take a whole burst of callers and keep them.
"""

import asyncio
import gc
import itertools
import multiprocessing
import signal
import socket
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any

import uvicorn

from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log

# Each process calls it for itself, so it must survive pickling.
Configure = Callable[[], uvicorn.Config]

_PAUSE_S = 0.1
_END_S = 2  # for a worker to exit, after the time that it has for the requests under way
_KEPT_BLOCK_BYTES = 16 << 20


class _Server(uvicorn.Server):
    """Uvicorn on connections that it has not accepted itself."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self._tasks: set[asyncio.Task[Any]] = set()

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        gc.freeze()  # spares each full collection the walk over everything that start-up made
        # Once it has freed such a block, glibc reuses the memory of smaller ones. Otherwise it would fault in
        # new pages for each copy of an upload.
        bytes(_KEPT_BLOCK_BYTES)
        super().run(sockets or [])

    def _adopt(self, connection: socket.socket) -> None:
        def protocol() -> asyncio.Protocol:
            make: Any = self.config.http_protocol_class
            made: asyncio.Protocol = make(self.config, self.server_state, self.lifespan.state)
            return made

        async def connect() -> None:
            with suppress(OSError):  # the caller has gone already
                await asyncio.get_running_loop().connect_accepted_socket(protocol, connection)

        self._start(connect())

    def _start(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task


class _WorkerServer(_Server):
    """It stops when the first process closes the channel, or dies."""

    def __init__(self, config: uvicorn.Config, channel: socket.socket) -> None:
        super().__init__(config)
        self._channel = channel

    def handle_exit(self, sig: int, frame: object) -> None:
        """A terminal or a service manager signals the whole group, and the first process decides."""

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        asyncio.get_running_loop().add_reader(self._channel.fileno(), self._receive)
        with suppress(OSError):
            self._channel.send(b".")

    def _receive(self) -> None:
        try:
            message, descriptors, _, _ = socket.recv_fds(self._channel, 1, 1)
        except ConnectionError:
            message, descriptors = b"", []
        for descriptor in descriptors:
            self._adopt(socket.socket(fileno=descriptor))
        if not message:
            asyncio.get_running_loop().remove_reader(self._channel.fileno())
            self.should_exit = True


def _work(configure: Configure, channel: socket.socket) -> None:
    channel.setblocking(True)
    _WorkerServer(configure(), channel).run()


class _Worker:
    """The first process's end of another."""

    def __init__(self, configure: Configure) -> None:
        self.channel, theirs = socket.socketpair()
        context = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
        self.process = context.Process(target=_work, args=(configure, theirs))
        # A child keeps ignoring it, so Ctrl-C cannot interrupt its imports.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            with theirs:
                self.process.start()
        finally:
            signal.signal(signal.SIGINT, handler)

    def take(self, connection: socket.socket) -> bool:
        self.channel.setblocking(False)
        try:
            socket.send_fds(self.channel, [b"."], [connection.fileno()])
        except OSError:  # it has died, or is far behind
            return False
        connection.close()
        return True

    def end(self) -> None:
        self.channel.close()
        self.process.kill()
        self.process.join()


class FirstServer(_Server):
    """The server in the command's own process. Its context holds the other processes."""

    def __init__(self, configure: Configure, listener: socket.socket, processes: int) -> None:
        super().__init__(configure())
        self._configure, self._listener, self._processes = configure, listener, processes
        self._workers: list[_Worker] = []

    def __enter__(self) -> "FirstServer":
        try:
            self._workers.extend(_Worker(self._configure) for _ in range(self._processes - 1))
            if not all(worker.channel.recv(1) for worker in self._workers):
                raise BoxwrightError("a further process of the gateway did not start: try --workers 1")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self._workers:
            worker.end()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._listener.listen(self.config.backlog)
        self._listener.setblocking(False)
        self._dealing = self._start(self._deal())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._dealing.cancel()
        await asyncio.wait([self._dealing])
        for worker in self._workers:
            worker.channel.close()
        loop = asyncio.get_running_loop()
        deadline = loop.time() + (self.config.timeout_graceful_shutdown or 0) + _END_S
        await super().shutdown([self._listener])
        while _any_alive(self._workers) and not self.force_exit and loop.time() < deadline:
            await asyncio.sleep(_PAUSE_S)

    async def _deal(self) -> None:
        for turn in itertools.cycle(range(self._processes)):
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:  # such as too many open files
                await asyncio.sleep(_PAUSE_S)
                continue
            if turn == 0 or not self._hand_over(connection, turn - 1):
                self._adopt(connection)

    def _hand_over(self, connection: socket.socket, index: int) -> bool:
        worker = self._workers[index]
        if worker.take(connection):
            return True
        if not worker.process.is_alive():
            log.print(f"warning: a gateway process ended with status {worker.process.exitcode}: replacing it")
            worker.end()
            with suppress(OSError):  # its next turn tries again
                self._workers[index] = _Worker(self._configure)
        return False


def _any_alive(workers: Sequence[_Worker]) -> bool:
    return any(worker.process.is_alive() for worker in workers)
