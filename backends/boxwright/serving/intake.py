"""Turns a batch of requests into one list of checked pictures."""

import base64
import binascii
from collections.abc import Sequence
from typing import TypeVar

from boxwright.manifest import Limits
from boxwright.pictures import Picture, admit
from boxwright.refusal import RefusalError
from boxwright.serving.jobs import Job, read_thresholds
from boxwright_client import contract
from boxwright_client.contract import Thresholds

_Result = TypeVar("_Result")


class Intake:
    """`pictures`, `thresholds` and `want_masks` have an entry a slot; `spans` has one a job."""

    def __init__(self, jobs: Sequence[Job], limits: Limits) -> None:
        self.pictures: list[Picture] = []
        self.thresholds: list[Thresholds] = []
        self.want_masks: list[bool] = []
        self.spans: list[slice | RefusalError] = []
        for job in jobs:
            try:
                thresholds = read_thresholds(job.parameters)
                pictures = _read_pictures(job, limits)
            except RefusalError as refusal:
                self.spans.append(refusal.detached())
                continue
            self.spans.append(slice(len(self.pictures), len(self.pictures) + len(pictures)))
            self.pictures += pictures
            self.thresholds += [thresholds] * len(pictures)
            self.want_masks += [contract.DET_MASKS in job.outputs] * len(pictures)

    def by_job(self, outcomes: Sequence[_Result | RefusalError]) -> list[list[_Result] | RefusalError]:
        """Group the slots' outcomes. A request fails as a whole when any of its pictures does."""
        return [
            span if isinstance(span, RefusalError) else _all_or_refusal(outcomes[span]) for span in self.spans
        ]


def _all_or_refusal(outcomes: Sequence[_Result | RefusalError]) -> list[_Result] | RefusalError:
    results = []
    for outcome in outcomes:
        if isinstance(outcome, RefusalError):
            return outcome
        results.append(outcome)
    return results


def _read_pictures(job: Job, limits: Limits) -> list[Picture]:
    if len(job.inputs) != 1:
        names = ", ".join(contract.INPUTS)
        raise RefusalError("tensor", f"send exactly one of the inputs {names}; got {len(job.inputs)}")
    ((name, tensor),) = job.inputs.items()
    values = tensor.as_numpy()
    if not len(values):
        raise RefusalError("tensor", f"{name} holds no picture: its batch size is 0")
    if name == contract.FRAME:
        return [admit(frame, limits) for frame in values]
    files = values.ravel().tolist()
    return [admit(_from_base64(file) if name == contract.IMAGE_BASE64 else file, limits) for file in files]


def _from_base64(text: bytes) -> bytes:
    try:
        # The `base64` command wraps its lines.
        return base64.b64decode(b"".join(text.split()), validate=True)
    except binascii.Error as error:
        raise RefusalError("format", f"{contract.IMAGE_BASE64} is not plain base64: {error}") from None
