"""Many pictures through one session: several to a request, several requests at once, answers in order."""

import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from boxwright_client.detections import Detections
from boxwright_client.errors import BoxwrightError, InvalidInputError, OverloadedError, RequestTimeoutError
from boxwright_client.picture_inputs import ChannelOrder, Picture
from boxwright_client.session import Session
from boxwright_client.transport import Call, Query
from boxwright_client.wire import Payload

Outcome = Detections | InvalidInputError

# Two batches of 32 for each of four instances: one running and one waiting.
DEFAULT_IN_FLIGHT = 256
_USUAL_REQUESTS = 16
_MOST_REQUESTS = 64
# A picture that travels is held twice, as it is and in its request.
_MOST_BYTES_HELD = 256_000_000
# How much of the server's time to keep under way.
_AHEAD_S = 2.0
# A source slower than this is not waited for to fill a request.
_GATHER_S = 0.02


class _PendingRequest(NamedTuple):
    answer: "Future[list[Outcome]]"
    call: Call
    pictures: int
    byte_size: int


class PictureStream:
    """Pictures on their way. One thread calls `put` while there is room, and `take` for the answers.

    The number in flight starts at one and grows to what the server answers in two seconds, so that a GPU's
    batches fill and a slow CPU's queue stays short. A server can also slow down with a full window before it,
    so the timeout runs from the last answer to any request.
    """

    def __init__(self, session: Session, query: Query, max_batch: int, max_in_flight: int) -> None:
        if max_in_flight < 1:
            raise InvalidInputError(f"max_in_flight must be at least 1, not {max_in_flight}")
        self._session = session
        self._query = query
        self._max_batch = 1 if query.parameters.tile_size else max_batch  # its tiles fill batches
        self._max_in_flight = max_in_flight
        self._window = 1.0
        self._has_met_overload = False
        self._answered = 0  # pictures
        self._progress_at = 0.0
        self._threads = ThreadPoolExecutor(_MOST_REQUESTS, thread_name_prefix="boxwright")
        # malloc keeps what a thread frees for that thread. If each waiting thread copied its own request,
        # memory would grow by megabytes whenever a busy moment added one.
        self._sender = ThreadPoolExecutor(1, thread_name_prefix="boxwright-sender")
        self._requests: deque[_PendingRequest] = deque()
        self._gathered: list[Payload] = []
        self._gathered_bytes = 0
        self._pictures = 0
        self._byte_size = 0
        self._last_sent = 0.0

    @property
    def has_room(self) -> bool:
        return (
            self._pictures < int(self._window)
            and self._byte_size < _MOST_BYTES_HELD
            and len(self._requests) < _MOST_REQUESTS
        )

    @property
    def oldest(self) -> "Future[list[Outcome]] | None":
        """The answer that `take` gives next."""
        return self._requests[0].answer if self._requests else None

    @property
    def seconds_left(self) -> float:
        """How much longer the server may go without answering."""
        return max(self._progress_at + self._session.timeout_s - time.monotonic(), 0)

    def put(self, payload: Payload | InvalidInputError) -> None:
        if isinstance(payload, InvalidInputError):
            self.flush()
            refusal: Future[list[Outcome]] = Future()
            refusal.set_result([payload])
            self._track(_PendingRequest(refusal, Call(0), 1, 0))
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
            # Long enough for every other request to go first. `seconds_left` is the limit that counts.
            call = Call(self._session.timeout_s, self._sender, turns=_MOST_REQUESTS)
            if all(request.answer.done() for request in reversed(self._requests)):
                self._progress_at = time.monotonic()
            answer = self._threads.submit(self._ask, self._gathered, call)
            held = self._gathered_bytes * (1 if self._gathered[0].reference else 2)
            self._track(_PendingRequest(answer, call, len(self._gathered), held))
            self._gathered, self._gathered_bytes = [], 0
            self._last_sent = time.monotonic()

    def take(self) -> list[Outcome]:
        """Wait for the oldest request."""
        started, answer = time.monotonic(), self._requests[0].answer
        while not answer.done():
            if not self.seconds_left:
                raise self.give_up()
            wait([answer], self.seconds_left)
        outcomes = answer.result()
        request = self._requests.popleft()
        self._pictures -= request.pictures
        self._byte_size -= request.byte_size
        # Waiting for the server is not the source being slow.
        self._last_sent += time.monotonic() - started
        return outcomes

    def give_up(self) -> BoxwrightError:
        """Why the oldest request has no answer. Finding that out may take a moment."""
        cause = self._requests[0].call.last_error or RequestTimeoutError()
        return self._session.explained(cause, self._query.model, Call(self._session.timeout_s))

    def close(self) -> None:
        for request in self._requests:
            request.call.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._sender.shutdown(wait=False)

    def _joins(self, payload: Payload) -> bool:
        return payload.kind == self._gathered[0].kind and payload.fits_after(self._gathered_bytes)

    def _track(self, request: _PendingRequest) -> None:
        self._requests.append(request)
        self._pictures += request.pictures
        self._byte_size += request.byte_size

    def _ask(self, payloads: list[Payload], call: Call) -> list[Outcome]:
        started, answered_before = time.monotonic(), self._answered
        try:
            found: list[Outcome] = [*self._session.detect(self._query, payloads, call)]
        except InvalidInputError as error:
            self._progress_at = time.monotonic()
            if len(payloads) == 1:
                return [error]
            # The server refuses a request whole, so halve it until the bad picture is alone.
            half = len(payloads) // 2
            return self._ask(payloads[:half], call) + self._ask(payloads[half:], call)
        # Threads may overwrite each other's steps here, which only slows the change.
        self._progress_at = now = time.monotonic()
        self._answered += len(payloads)
        seconds_each = (now - started) / max(self._answered - answered_before, 1)
        self._resize(len(payloads), seconds_each, isinstance(call.last_error, OverloadedError))
        return found

    def _resize(self, pictures: int, seconds_each: float, was_refused: bool) -> None:
        """As TCP's does, the window doubles each round trip until the first refusal, and then creeps up."""
        self._has_met_overload |= was_refused
        growth = pictures / self._window if self._has_met_overload else pictures
        window = self._window + (-pictures if was_refused else growth)
        timeout_s = self._session.timeout_s
        if window * seconds_each > (ahead_s := min(_AHEAD_S, timeout_s / 8)):
            window = ahead_s / seconds_each
        # A second picture keeps the server busy, if there is time for both.
        fewest = 2 if 4 * seconds_each < timeout_s else 1
        self._window = min(max(window, fewest), self._max_in_flight)


def load_or_refuse(
    session: Session, picture: Picture, channel_order: ChannelOrder
) -> Payload | InvalidInputError:
    try:
        return session.load(picture, channel_order)
    except InvalidInputError as error:
        return error


def checked(outcome: Outcome, return_errors: bool) -> Outcome:
    if isinstance(outcome, InvalidInputError) and not return_errors:
        raise outcome
    return outcome
