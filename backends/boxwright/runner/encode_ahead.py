"""Gives jobs their prompts' vectors before they join a batch. New prompts are encoded on a thread."""

import threading
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from queue import SimpleQueue

from msgspec.structs import replace

from boxwright.cpu.text_encoder import TextEncoder
from boxwright.runner.batcher import QueuedJob


@dataclass
class _Encoding:
    """One list of prompts, and the jobs that wait for it."""

    prompts: tuple[str, ...]
    steps: Iterator[bytes]
    jobs: list[QueuedJob] = field(default_factory=list)
    vectors: list[bytes] = field(default_factory=list)
    error: Exception | None = None


class PromptQueue:
    """For the event loop's thread alone. Lists take turns, a prompt each, so a long one holds up no other."""

    def __init__(self, encoder: TextEncoder, wake: Callable[[], object]) -> None:
        """`wake` is called from another thread when a list has been encoded."""
        self.waiting: dict[tuple[str, ...], _Encoding] = {}
        self._encoder, self._wake = encoder, wake
        self._turns: SimpleQueue[_Encoding] = SimpleQueue()
        self._finished: SimpleQueue[_Encoding] = SimpleQueue()
        threading.Thread(target=self._encode, daemon=True).start()

    def ready_or_hold(self, queued: QueuedJob) -> QueuedJob | None:
        """The job with its vectors, or None if `take_finished` will give it."""
        prompts = queued.job.parameters.prompts
        if vectors := self._encoder.cached(prompts):
            return _with_vectors(queued, vectors)
        if encoding := self.waiting.get(prompts):
            encoding.jobs.append(queued)
        else:
            self.waiting[prompts] = _Encoding(prompts, self._encoder.vectors(prompts), [queued])
            self._turns.put(self.waiting[prompts])
        return None

    def remove(self, tokens: Container[bytes]) -> list[QueuedJob]:
        removed = []
        for prompts, encoding in list(self.waiting.items()):
            removed += [queued for queued in encoding.jobs if queued.job.token in tokens]
            encoding.jobs = [queued for queued in encoding.jobs if queued.job.token not in tokens]
            if not encoding.jobs:
                del self.waiting[prompts]
        return removed

    def take_finished(self) -> Iterator[tuple[QueuedJob, Exception | None]]:
        """Each job with its vectors, or with what went wrong."""
        for _ in range(self._finished.qsize()):
            encoding = self._finished.get()
            if encoding.jobs:
                del self.waiting[encoding.prompts]
                vectors = b"".join(encoding.vectors)
                yield from ((_with_vectors(queued, vectors), encoding.error) for queued in encoding.jobs)

    def _encode(self) -> None:
        while True:
            encoding = self._turns.get()
            if not encoding.jobs:  # all were cancelled
                continue
            try:
                encoding.vectors.append(next(encoding.steps))
            except Exception as error:
                encoding.error = error
            if encoding.error or len(encoding.vectors) == len(encoding.prompts):
                self._finished.put(encoding)
                self._wake()
            else:
                self._turns.put(encoding)


def _with_vectors(queued: QueuedJob, vectors: bytes) -> QueuedJob:
    parameters = queued.job.parameters._replace(prompt_vectors=vectors)
    return queued._replace(job=replace(queued.job, parameters=parameters))
