"""A Triton model's handler, with what running its batches takes: turns, timing and housekeeping."""

import math
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

from boxwright.heap import RELEASE_INTERVAL_S
from boxwright.refusal import RefusalError
from boxwright.serving.requests import Reply, Request, Slowness
from boxwright.serving.runners import BATCH_FAILED, CancelledRequestError
from boxwright.usage import SharedUsage, Usage
from boxwright_client.errors import ServerError

_HAND_OVER_INTERVAL_S = 0.5


class Handler(Protocol):
    """The work of one Triton model."""

    usage: Usage
    replies_early: bool  # while the runner still has the work, unless it is given `is_wanted`

    def handle(
        self, requests: Sequence[Request], is_wanted: Callable[[], bool] | None = None
    ) -> Sequence[Reply]:
        """Answer every request of a batch, in order. The arrays stay valid until the next batch.

        It asks `is_wanted` now and then, and may leave the work undone once that says no.
        """

    def unfinished(self) -> tuple[int, float]:
        """How many pictures it has replied to early are still in the runner, and the oldest's age."""

    def slowness(self, request: Request) -> Slowness | None: ...

    def batch_key(self, request: Request) -> Hashable:
        """Only requests with the same one can share a batch."""

    def release_spare_memory(self) -> None: ...

    def is_usable(self) -> bool:
        """After an error: whether the next batch can succeed in this process."""

    def close(self) -> None: ...


class BatchWorker:
    """Whoever calls `answer` holds `turn` until it is done with the replies."""

    def __init__(
        self, handler: Handler, shared_usage: SharedUsage, report_failure: Callable[[Handler], None]
    ) -> None:
        """`report_failure` is called while an unforeseen exception is being handled."""
        self.handler = handler
        self.turn = threading.Lock()
        self.seconds_a_picture = math.inf  # in the last batch that it saw to the end
        self._shared_usage, self._report_failure = shared_usage, report_failure
        self._started_at = self._handed_over_at = self._released_at = time.monotonic()

    def answer(
        self, requests: Sequence[Request], pictures: int, is_wanted: Callable[[], bool] | None = None
    ) -> Sequence[Reply]:
        self._started_at = time.monotonic()
        if self._started_at - self._handed_over_at > _HAND_OVER_INTERVAL_S:
            self._between_batches()
        try:
            replies = self.handler.handle(requests, is_wanted)
        except Exception:
            self._report_failure(self.handler)
            return [ServerError(BATCH_FAILED)] * len(requests)
        if (is_wanted or not self.handler.replies_early) and not isinstance(
            replies[-1], CancelledRequestError
        ):
            self.seconds_a_picture = (time.monotonic() - self._started_at) / pictures
        for reply in replies:
            if isinstance(reply, RefusalError):
                self.handler.usage.refuse(reply.cause)
        return replies

    def keep_house(self) -> float:
        """From any thread. Gives the age of the batch under way, or 0."""
        if not self.turn.acquire(blocking=False):
            return time.monotonic() - self._started_at
        try:
            # Or a batch that has taken its turn, and not yet noted its start, would seem as old as the last.
            self._started_at = time.monotonic()
            self._between_batches()
        finally:
            self.turn.release()
        return 0

    def _between_batches(self) -> None:
        self._handed_over_at = time.monotonic()
        self._shared_usage.take_from(self.handler.usage)
        if self._handed_over_at - self._released_at > RELEASE_INTERVAL_S:
            self._released_at = self._handed_over_at
            self.handler.release_spare_memory()
