"""What the client asks of a protocol, in terms that gRPC and HTTP share."""

import math
import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from os import PathLike
from typing import NamedTuple, Protocol, TypeVar

from boxwright_client.contract import Parameters
from boxwright_client.errors import BoxwrightError, InvalidInputError

_Result = TypeVar("_Result")

# In the INTERNAL error with which Triton fails the requests of a Python worker that has died.
WORKER_DIED = re.compile(r"Stub process (\S+ )?is not healthy|Failed to obtain the health mutex")


@dataclass(frozen=True)
class Tls:
    """PEM files. `ca` signed the server's certificate; without it the usual public authorities are trusted.

    `certificate` and `key` are the client's own, for mutual TLS.
    """

    ca: str | PathLike[str] | None = None
    certificate: str | PathLike[str] | None = None
    key: str | PathLike[str] | None = None

    def __post_init__(self) -> None:
        if (self.certificate is None) != (self.key is None):
            raise InvalidInputError("mutual TLS needs both the client's certificate and its key")


class ModelConfig(NamedTuple):
    max_batch: int
    outputs: list[str]
    parameters: dict[str, str]
    versions: list[str]  # those that it names as served


class InputTensor(NamedTuple):
    """Its bytes are `parts` joined or, if `region` is named, the start of that shared memory."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    parts: Sequence[bytes | memoryview]
    region: str | None = None

    @property
    def byte_size(self) -> int:
        return sum(map(len, self.parts))


class Query(NamedTuple):
    """What a request says besides its pictures. No `outputs` means all that the model has."""

    model: str
    parameters: Parameters = Parameters()
    masks: bool = True
    outputs: Sequence[str] = ()


class Reply(NamedTuple):
    version: str
    outputs: dict[str, bytes]
    shapes: dict[str, Sequence[int]]


class Call:
    """One request's deadline, and the means for another thread to cancel it. The clock runs from `start`."""

    def __init__(
        self, timeout_s: float, sender: Executor | None = None, *, cancellable: bool = True, turns: int = 1
    ) -> None:
        """A request that queues behind others of its client's gets the timeout for each of its `turns`."""
        self.timeout_s = timeout_s
        self._turns = turns
        self.cancellable = cancellable
        self._sender = sender
        self.cancelled = threading.Event()
        self.last_error: BoxwrightError | None = None  # the reason for its latest retry
        self._abort: Callable[[], object] | None = None
        self._latest_deadline = math.inf
        self.start()

    def start(self) -> None:
        self._deadline = min(time.monotonic() + self.timeout_s * self._turns, self._latest_deadline)

    def sequel(self) -> "Call":
        """A call that has only the time which this one has left."""
        call = Call(self.timeout_s, cancellable=self.cancellable)
        call._latest_deadline = self._deadline
        return call

    @property
    def remaining_s(self) -> float:
        # Never zero, which urllib3 refuses.
        return max(self._deadline - time.monotonic(), 0.001)

    def on_sender(self, send: Callable[[], _Result]) -> _Result:
        """Run the step that copies the pictures on the `sender`, if there is one. It must not wait."""
        return send() if self._sender is None else self._sender.submit(send).result()

    def on_cancel(self, abort: Callable[[], object] | None) -> None:
        self._abort = abort
        if abort and self.cancelled.is_set():
            abort()

    def cancel(self) -> None:
        self.cancelled.set()
        if abort := self._abort:
            abort()


class Transport(Protocol):
    """Safe to share between threads. It makes one attempt, and raises only Boxwright's errors."""

    def infer(self, query: Query, tensor: InputTensor, call: Call) -> Reply: ...

    def model_config(self, model: str, version: str, call: Call) -> ModelConfig: ...

    def model_names(self, call: Call) -> set[str]: ...

    def is_ready(self, call: Call) -> bool: ...

    def register_region(self, name: str, byte_size: int, call: Call) -> None: ...

    def unregister_region(self, name: str, call: Call) -> None: ...

    def close(self) -> None: ...
