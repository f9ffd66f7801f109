"""A front's batch, as calls to its own runner and to those that the batch's tokens name."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from boxwright.pictures import Picture
from boxwright.refusal import RefusalError
from boxwright.runner.connection import RunnerConnection
from boxwright.runner.ledger import Ledger
from boxwright.runner.messages import Job, Lost, Outcome, Refused, Result
from boxwright.serving.tokens import device_of
from boxwright_client.errors import BoxwrightError, ServerError, ServerUnavailableError

BATCH_FAILED = "the model failed on this batch; see the server's log"
_UNKNOWN_TOKEN = "no result has this token: its lease has ended, or the runner has started again"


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
    ) -> None:
        self.device = device
        self.own = RunnerConnection(address_of(device), sends_pictures, polls, ledger)
        self._address_of = address_of
        self._others: dict[int, RunnerConnection] = {}

    def run(
        self, batch: Sequence[RequestWork], keep: bool, is_wanted: Callable[[], bool] | None
    ) -> list[list[Result] | BoxwrightError]:
        """Each request's results. It fails as a whole when any of its pictures does."""
        by_device: dict[int, list[bytes]] = {self.device: []}
        jobs: list[Job] = []
        pictures: list[Picture] = []
        for work in batch:
            jobs += work.jobs
            pictures += work.pictures
            for token in work.collect:
                by_device.setdefault(device_of(token), []).append(token)
        outcomes: dict[bytes, Outcome | BoxwrightError] = {}
        for device, tokens in by_device.items():
            own_jobs = jobs if device == self.device else []
            try:
                if tokens or own_jobs:
                    answer = (
                        self.own.call(jobs, pictures, tokens, keep, is_wanted)
                        if device == self.device
                        else self._collect_elsewhere(device, tokens, keep)
                    )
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


def _results(
    work: RequestWork, outcomes: dict[bytes, Outcome | BoxwrightError]
) -> list[Result] | BoxwrightError:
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
            return outcome
    return results
