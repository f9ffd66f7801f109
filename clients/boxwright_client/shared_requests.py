"""Calls that are made at the same time share a request, which costs Python far more than a picture does.

A few requests of one kind go at once. A further call waits until one of those ends, and the calls that come
meanwhile join it. The first call of a request sends it: a thread does so itself, and a task uses a pool.
"""

import asyncio
import threading
from collections.abc import Hashable
from concurrent.futures import Executor
from dataclasses import dataclass, field

from boxwright_client.detections import Detections
from boxwright_client.errors import (
    BoxwrightError,
    ModelNotFoundError,
    RequestTimeoutError,
    ServerUnavailableError,
)
from boxwright_client.session import Session
from boxwright_client.transport import Call, Query
from boxwright_client.wire import Payload

# With more, requests are too small to save much. With fewer, the server idles between them.
_REQUESTS_AT_ONCE = 3
# Tasks that are answered together call again together. In one request, client and server would take turns.
_MOST_ONCE_IT_MAY_GO = 8
# A slower server is not held back by its client, and may have many replicas to keep busy.
_LONGEST_WAIT_S = 0.01
# No picture causes these, so each call would get the same by itself.
_COMMON_ERRORS = (ModelNotFoundError, RequestTimeoutError, ServerUnavailableError)


class _SharedRequest:
    """It starts as one call's own. Bare locks are its signals, since they wake each waiter only once."""

    call: Call
    task: "asyncio.Future[None]"

    def __init__(self, query: Query, payload: Payload, loop: object = None) -> None:
        # Files share only with their own format, so that a JPEG never waits for one that is slow to decode.
        self.query, self.key = query, (query, payload.kind or payload.data[:2], loop)
        self.payloads = {self: payload}  # of the calls that still wait, each under its own request
        self.byte_size = len(payload.data)
        self.found: dict[_SharedRequest, Detections] = {}
        self.error: BoxwrightError | None = None
        self.turn, self.answered = threading.Lock(), threading.Lock()
        self.turn.acquire()
        self.answered.acquire()

    def answer_to(self, own: "_SharedRequest") -> Detections | None:
        """None if that call must ask again by itself, since the failure may have been another's."""
        if error := self.error:
            raise error if own is self else type(error)(*error.args)
        return self.found.pop(own, None)


@dataclass
class _Traffic:
    """The requests of one kind."""

    under_way: set[_SharedRequest] = field(default_factory=set)
    gathering: _SharedRequest | None = None

    def start(self, request: _SharedRequest) -> None:
        if request not in self.under_way:
            self.under_way.add(request)
            request.turn.release()


class RequestSharing:
    """Each call keeps its own answer, error, timeout and cancellation."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._lock = threading.Lock()
        self._traffic: dict[Hashable, _Traffic] = {}

    def detect(self, query: Query, payload: Payload) -> Detections:
        own = _SharedRequest(query, payload)
        try:
            if (request := self._join(own, cancellable=False)) is own:
                self._send(own)
        finally:
            self._end(own)  # even after Ctrl-C, since other threads may wait for it
        with request.answered:
            pass
        found = request.answer_to(own)
        return self._session.detect(query, [payload], request.call.sequel())[0] if found is None else found

    async def detect_in_task(self, query: Query, payload: Payload, threads: Executor) -> Detections:
        loop = asyncio.get_running_loop()
        own = _SharedRequest(query, payload, loop)
        if (request := self._join(own, cancellable=True)) is own:
            try:
                own.task = loop.run_in_executor(threads, self._send_and_end, own)
            except RuntimeError as error:
                self._end(own)
                raise BoxwrightError("the client is closed") from error
        try:
            await asyncio.shield(request.task)
        except asyncio.CancelledError:
            self._leave(request, own)
            raise
        if (found := request.answer_to(own)) is not None:
            return found
        call = request.call.sequel()
        try:
            return (await loop.run_in_executor(threads, self._session.detect, query, [payload], call))[0]
        except asyncio.CancelledError:
            call.cancel()
            raise

    def _join(self, own: _SharedRequest, cancellable: bool) -> _SharedRequest:
        """The request that will hold its picture."""
        payload, most = own.payloads[own], self._session.most_pictures(own.query)
        with self._lock:
            traffic = self._traffic.get(own.key) or self._traffic.setdefault(own.key, _Traffic())
            if request := traffic.gathering:
                room = min(most, _MOST_ONCE_IT_MAY_GO) if request in traffic.under_way else most
                if len(request.payloads) < room and payload.fits_after(request.byte_size):
                    request.payloads[own] = own.payloads.pop(own)
                    request.byte_size += own.byte_size
                else:
                    traffic.start(request)
                    request = None
            if request is None:
                own.call = Call(self._session.timeout_s, cancellable=cancellable)
                request = traffic.gathering = own
            is_full = len(request.payloads) >= most or not payload.fits_after(request.byte_size)
            if is_full or len(traffic.under_way) < _REQUESTS_AT_ONCE:
                traffic.start(request)
        return request

    def _leave(self, request: _SharedRequest, own: _SharedRequest) -> None:
        with self._lock:
            request.payloads.pop(own, None)
            if is_unwanted := not request.payloads:
                self._stop_gathering(request)
        if is_unwanted:
            request.call.cancel()

    def _send(self, request: _SharedRequest) -> None:
        request.turn.acquire(timeout=_LONGEST_WAIT_S)
        with self._lock:
            self._stop_gathering(request)
            self._traffic.setdefault(request.key, _Traffic()).start(request)
            payloads = dict(request.payloads)
        try:
            if payloads:
                found = self._session.detect_together(request.query, list(payloads.values()), request.call)
                request.found = dict(zip(payloads, found, strict=True))
        except BoxwrightError as error:
            if len(payloads) == 1 or isinstance(error, _COMMON_ERRORS):
                request.error = error

    def _send_and_end(self, request: _SharedRequest) -> None:
        try:
            self._send(request)
        finally:
            self._end(request)

    def _end(self, request: _SharedRequest) -> None:
        with self._lock:
            self._stop_gathering(request)
            request.payloads.clear()  # or its reference to itself would keep the pictures
            if traffic := self._traffic.get(request.key):
                traffic.under_way.discard(request)
                if traffic.gathering and len(traffic.under_way) < _REQUESTS_AT_ONCE:
                    traffic.start(traffic.gathering)
                if not (traffic.gathering or traffic.under_way):
                    del self._traffic[request.key]
        request.answered.release()

    def _stop_gathering(self, request: _SharedRequest) -> None:
        if (traffic := self._traffic.get(request.key)) and traffic.gathering is request:
            traffic.gathering = None
