"""A front's batch as calls to runners, and the tokens that say which runner has a picture.

A token names one picture's job, and passes between an ensemble's steps in place of tensors. It is random,
since clients can call a step directly, and ASCII, which reads as finite numbers in a tensor of any type.
"""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from boxwright.pictures import Picture
from boxwright.refusal import RefusalError
from boxwright.runner.connection import RunnerConnection
from boxwright.runner.messages import Job, Lost, Outcome, Refused, Result, Unfinished
from boxwright.runner.shared_memory import Ledger
from boxwright_client.errors import BoxwrightError, ServerError, ServerUnavailableError

_MARK = b"BWTK"
_DEVICE = slice(4, 8)
_TOKEN_BYTES = 32
_TOKEN = re.compile(_MARK + rb"\d{4}.{24}", re.DOTALL)
BATCH_FAILED = "the model failed on this batch; see the server's log"
_UNKNOWN_TOKEN = "no result has this token: its lease has ended, or the runner has started again"

Results = list[Result] | BoxwrightError
_Outcomes = dict[bytes, Outcome | BoxwrightError]


def new_token(device: int) -> bytes:
    return b"%b%04d%b" % (_MARK, device, os.urandom(12).hex().encode())


def device_of(token: bytes) -> int:
    return int(token[_DEVICE])


def token_tensor(tokens: Sequence[bytes]) -> NDArray[Any]:
    return np.ndarray((len(tokens), _TOKEN_BYTES), np.uint8, b"".join(tokens))


def tokens_in(values: NDArray[Any]) -> list[bytes] | None:
    """None if it is a real tensor."""
    if values.nbytes != _TOKEN_BYTES * len(values):
        return None
    tokens = _TOKEN.findall(values.tobytes())
    return tokens if len(tokens) == len(values) else None


class CancelledRequestError(BoxwrightError):
    def __init__(self) -> None:
        super().__init__("the request was cancelled")


class RequestWork(Struct):
    """What one request needs of the runners: new `jobs`, and then the results of `collect`."""

    jobs: Sequence[Job] = ()
    pictures: Sequence[Picture] = ()  # one for each job, or none
    collect: Sequence[bytes] = ()


class Runners:
    def __init__(
        self,
        address_of: Callable[[int], str],
        device: int,
        sends_pictures: bool,
        polls: bool = False,
        ledger: Ledger | None = None,
        pins: bool = True,
    ) -> None:
        self.device = device
        self.own = RunnerConnection(address_of(device), sends_pictures, polls, ledger, pins)
        self._address_of = address_of
        self._others: dict[int, RunnerConnection] = {}

    def run(
        self,
        batch: Sequence[RequestWork],
        keep: bool,
        is_wanted: Callable[[], bool] | None,
        on_early: Callable[[int, Results], None] | None = None,
    ) -> list[Results]:
        """Each request's results. It fails as a whole when any of its pictures does.

        Whenever it must go on waiting, `on_early` gets the place and results of each request that is done.
        """
        by_device: dict[int, list[bytes]] = {self.device: []}
        jobs: list[Job] = []
        pictures: list[Picture] = []
        for work in batch:
            jobs += work.jobs
            pictures += work.pictures
            for token in work.collect:
                by_device.setdefault(device_of(token), []).append(token)
        outcomes: _Outcomes = {}
        for device, tokens in by_device.items():
            own_jobs = jobs if device == self.device else []
            try:
                if device != self.device:
                    outcomes.update(zip(tokens, self._collect_elsewhere(device, tokens, keep), strict=True))
                elif tokens or jobs:
                    answer = self.own.call(jobs, pictures, tokens, keep, is_wanted, bool(on_early))
                    outcomes.update(zip(tokens, answer, strict=True))
                    while on_early and (tokens := _unfinished(tokens, outcomes)):
                        for place, work in enumerate(batch):
                            if not _unfinished(work.collect, outcomes):
                                on_early(place, _results(work, outcomes))
                        answer = self.own.call([], collect=tokens, keep=keep, in_parts=True)
                        outcomes.update(zip(tokens, answer, strict=True))
            except ServerUnavailableError as error:
                gone = ServerUnavailableError(str(error))  # the caught one's frames hold the whole batch
                outcomes.update(dict.fromkeys([*tokens, *(job.token for job in own_jobs)], gone))
        return [_results(work, outcomes) for work in batch]

    def close(self) -> None:
        for connection in (self.own, *self._others.values()):
            connection.close()

    def _collect_elsewhere(self, device: int, tokens: list[bytes], keep: bool) -> list[Outcome]:
        connection = self._others.get(device) or RunnerConnection(self._address_of(device), False)
        outcomes = connection.call([], collect=tokens, keep=keep)
        self._others[device] = connection
        return outcomes


def _unfinished(tokens: Sequence[bytes], outcomes: _Outcomes) -> list[bytes]:
    return [token for token in tokens if token not in outcomes or isinstance(outcomes[token], Unfinished)]


def _results(work: RequestWork, outcomes: _Outcomes) -> Results:
    if work.jobs and isinstance(unsent := outcomes.get(work.jobs[0].token), BoxwrightError):
        return unsent
    results = []
    for outcome in map(outcomes.__getitem__, work.collect):
        if isinstance(outcome, Result):
            results.append(outcome)
        elif isinstance(outcome, Refused):
            return RefusalError(outcome.cause, outcome.message)
        elif isinstance(outcome, Lost):
            if outcome.reason == "cancelled":
                return CancelledRequestError()
            return (
                ServerError(BATCH_FAILED)
                if outcome.reason == "failed"
                else ServerUnavailableError(_UNKNOWN_TOKEN)
            )
        else:
            assert isinstance(outcome, BoxwrightError)
            return outcome
    return results
