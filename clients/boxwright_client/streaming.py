"""Many pictures through one session: several to a request, several requests at once, answers in order."""

import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from os import PathLike
from typing import NamedTuple

from boxwright_client.detections import Detections
from boxwright_client.errors import InvalidInputError
from boxwright_client.session import Session
from boxwright_client.transport import Call, Query
from boxwright_client.wire import ChannelOrder, Payload, Picture, load_payload

Outcome = Detections | InvalidInputError

# Two batches of 32 for each of four instances: one running and one waiting.
DEFAULT_IN_FLIGHT = 256
_FEWEST_IN_FLIGHT = 2
_USUAL_REQUESTS = 16
_MOST_REQUESTS = 64
_MOST_BYTES_IN_FLIGHT = 128_000_000
_REQUEST_BYTES = 4_000_000
_SLOW_ANSWER_S = 2.0
# A source slower than this is not waited for to fill a request.
_GATHER_S = 0.02


class _Request(NamedTuple):
    answer: "Future[list[Outcome]]"
    call: Call
    pictures: int
    byte_size: int


class Stream:
    """Pictures on their way. One thread calls `put` while there is room, and `take` for the answers.

    The number in flight starts small and grows while answers come quickly, so that a GPU's batches fill
    and a slow CPU's queue stays far shorter than the timeout.
    """

    def __init__(self, session: Session, query: Query, max_batch: int, max_in_flight: int) -> None:
        if max_in_flight < 1:
            raise InvalidInputError(f"max_in_flight must be at least 1, not {max_in_flight}")
        self._session = session
        self._query = query
        self._max_batch = 1 if "tile_size" in query.parameters else max_batch  # its tiles fill batches
        self._max_in_flight = max_in_flight
        self._window = min(_FEWEST_IN_FLIGHT, max_in_flight)
        self._threads = ThreadPoolExecutor(_MOST_REQUESTS, thread_name_prefix="boxwright")
        # malloc keeps what a thread frees for that thread. If each waiting thread copied its own request,
        # memory would grow by megabytes whenever a busy moment added one.
        self._sender = ThreadPoolExecutor(1, thread_name_prefix="boxwright-sender")
        self._requests: deque[_Request] = deque()
        self._gathered: list[Payload] = []
        self._gathered_bytes = 0
        self._pictures = 0
        self._byte_size = 0
        self._last_sent = 0.0

    @property
    def has_room(self) -> bool:
        return (
            self._pictures < self._window
            and self._byte_size < _MOST_BYTES_IN_FLIGHT
            and len(self._requests) < _MOST_REQUESTS
        )

    @property
    def oldest(self) -> "Future[list[Outcome]] | None":
        """The answer that `take` gives next."""
        return self._requests[0].answer if self._requests else None

    def put(self, payload: Payload | InvalidInputError) -> None:
        if isinstance(payload, InvalidInputError):
            self.flush()
            refusal: Future[list[Outcome]] = Future()
            refusal.set_result([payload])
            self._track(_Request(refusal, Call(0), 1, 0))
            return
        if self._gathered and not self._joins(payload):
            self.flush()
        self._gathered.append(payload)
        self._gathered_bytes += len(payload.data)
        full = len(self._gathered) >= min(self._window // _USUAL_REQUESTS, self._max_batch)
        if full or time.monotonic() - self._last_sent > _GATHER_S:
            self.flush()

    def flush(self) -> None:
        """Send what has been gathered."""
        if self._gathered:
            call = Call(self._session.timeout_s, self._sender)
            answer = self._threads.submit(self._ask, self._gathered, call)
            self._track(_Request(answer, call, len(self._gathered), self._gathered_bytes))
            self._gathered, self._gathered_bytes = [], 0
            self._last_sent = time.monotonic()

    def take(self) -> list[Outcome]:
        """Wait for the oldest request."""
        started = time.monotonic()
        outcomes = self._requests[0].answer.result()
        request = self._requests.popleft()
        self._pictures -= request.pictures
        self._byte_size -= request.byte_size
        # Waiting for the server is not the source being slow.
        self._last_sent += time.monotonic() - started
        return outcomes

    def close(self) -> None:
        for request in self._requests:
            request.call.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._sender.shutdown(wait=False)

    def _joins(self, payload: Payload) -> bool:
        fits = self._gathered_bytes + len(payload.data) <= _REQUEST_BYTES
        return fits and payload.frame_shape == self._gathered[0].frame_shape

    def _track(self, request: _Request) -> None:
        self._requests.append(request)
        self._pictures += request.pictures
        self._byte_size += request.byte_size

    def _ask(self, payloads: list[Payload], call: Call) -> list[Outcome]:
        started = time.monotonic()
        try:
            found: list[Outcome] = [*self._session.detect(self._query, payloads, call)]
        except InvalidInputError as error:
            if len(payloads) == 1:
                return [error]
            # The server refuses a request whole, so halve it until the bad picture is alone.
            half = len(payloads) // 2
            return self._ask(payloads[:half], call) + self._ask(payloads[half:], call)
        quick = time.monotonic() - started < min(_SLOW_ANSWER_S, call.timeout_s / 8)
        window = self._window + (len(payloads) if quick else -len(payloads))
        # Threads may overwrite each other's step here, which only slows the change.
        self._window = min(max(window, _FEWEST_IN_FLIGHT), self._max_in_flight)
        return found


def load_or_refuse(picture: Picture, channel_order: ChannelOrder) -> Payload | InvalidInputError:
    try:
        return load_payload(picture, channel_order)
    except InvalidInputError as error:
        return error


def checked(outcome: Outcome, return_errors: bool) -> Outcome:
    if isinstance(outcome, InvalidInputError) and not return_errors:
        raise outcome
    return outcome


def refuse_single_picture(pictures: object) -> None:
    if isinstance(pictures, str | bytes | PathLike):
        raise InvalidInputError("detect_many takes a list or iterator of pictures; use detect for one")
