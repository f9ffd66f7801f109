"""A detector's Triton models: the fused one, and each step of the ensemble.

`preprocess` submits the whole job and returns tokens at once. `engine` passes them on, and the later steps
collect the results, so Triton's hops overlap the runner's work. A step that is sent real tensors has the
runner do its own stage alone, and returns real tensors.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar

import numpy as np

from boxwright.manifest import CANDIDATES, KEPT_COLUMNS, PIXELS, Manifest, Stage, TensorSpec
from boxwright.pipeline.tiling import check_tiles
from boxwright.prompts import RecentPrompts
from boxwright.refusal import RefusalError
from boxwright.runner.messages import Job, Result
from boxwright.serving import client_frames, replies
from boxwright.serving.replies import ResultReader
from boxwright.serving.requests import (
    Arrays,
    Reply,
    Request,
    Slowness,
    has_cpu_file,
    parameters_reader,
    read_kept,
    read_pictures,
    read_sizes,
    read_tensors,
)
from boxwright.serving.runners import RequestWork, Results, Runners, new_token, token_tensor, tokens_in
from boxwright.usage import Usage
from boxwright.wiring import KEPT
from boxwright_client import contract
from boxwright_client.errors import BoxwrightError

_NO_TILES_WITH_TENSORS = (
    "tile_size needs an ensemble whose steps pass tokens, and this one's pass tensors: build the model again"
)
# A process serves one model, and each of its threads has a front.
_RECENT_PROMPTS = RecentPrompts()


class Front(ABC):
    stage: ClassVar[Stage]
    sends_pictures: ClassVar[bool] = False

    def __init__(self, manifest: Manifest, runners: Runners, flat_outputs: bool) -> None:
        """`flat_outputs` says that the model's config gives its outputs any length, which tokens need."""
        self.usage = Usage()
        self._detector, self._serving = manifest.detector, manifest.serving
        self._runners, self._has_masks = runners, self._detector.serves_masks
        self._flat_outputs = flat_outputs
        self._keeps_results = self.replies_early = False
        self._read_parameters = parameters_reader(self._detector)
        self._results = ResultReader(self._detector, self.usage)

    def handle(self, requests: Sequence[Request], is_wanted: Callable[[], bool] | None = None) -> list[Reply]:
        batch = [self._work_or_reply(request) for request in requests]
        works = [work for work in batch if isinstance(work, RequestWork)]
        if self.replies_early and not is_wanted:
            for work in works:
                # The reply gives the size, so it must wait for a picture whose header does not settle that.
                if None not in [each.size for each in work.pictures]:
                    work.collect = ()
        on_early = None
        if requests[0].send_early:
            asking = [
                each for each, work in zip(requests, batch, strict=True) if isinstance(work, RequestWork)
            ]
            on_early = partial(self._send_early, asking, works)
        outcomes = iter(self._runners.run(works, self._keeps_results, is_wanted, on_early) if works else ())
        if self._detector.prompting:
            outcomes = map(_noting_prompts, works, outcomes)
        return [
            self._reply_or_error(request, work, next(outcomes)) if isinstance(work, RequestWork) else work
            for request, work in zip(requests, batch, strict=True)
        ]

    def unfinished(self) -> tuple[int, float]:
        return self._runners.own.unfinished() if self.replies_early else (0, 0)

    def slowness(self, request: Request) -> Slowness | None:
        if not self.sends_pictures:
            return None
        try:
            parameters = self._read_parameters(request.parameters)
            if parameters.tile_size:
                return "tiles"
            if parameters.prompts and not _RECENT_PROMPTS.has_all(parameters.prompts):
                return "new_prompts"
            return "cpu_file" if has_cpu_file(request, self._serving.limits) else None
        except RefusalError:
            return None

    def batch_key(self, request: Request) -> bool:
        return True  # the runner takes any mixture

    def release_spare_memory(self) -> None:
        self._runners.own.release_spare_memory()
        client_frames.forget_closed_clients()

    def is_usable(self) -> bool:
        return True

    def close(self) -> None:
        self._runners.close()

    @abstractmethod
    def _work(self, request: Request) -> RequestWork | Arrays:
        """What the request needs of a runner or, if it needs nothing, its reply."""

    @abstractmethod
    def _reply(self, work: RequestWork, results: list[Result]) -> Reply: ...

    def _work_or_reply(self, request: Request) -> RequestWork | Reply:
        try:
            return self._work(request)
        except RefusalError as refusal:
            return refusal.detached()

    def _reply_or_error(self, request: Request, work: RequestWork, outcome: Results) -> Reply:
        return request.sent or (
            outcome if isinstance(outcome, BoxwrightError) else self._reply(work, outcome)
        )

    def _send_early(
        self, requests: Sequence[Request], works: Sequence[RequestWork], place: int, outcome: Results
    ) -> None:
        request, work = requests[place], works[place]
        if request.send_early and not request.sent:
            request.sent = self._reply_or_error(request, work, outcome)
            request.send_early(request.sent)

    def _picture_work(self, request: Request, stage: Stage, masks: bool) -> RequestWork:
        parameters = self._read_parameters(request.parameters)
        pictures = read_pictures(request, self._serving.limits)
        if parameters.tile_size:
            if stage != "fused":
                raise RefusalError("parameter", _NO_TILES_WITH_TENSORS)
            check_tiles(self._detector, pictures, parameters.tile_size)
        jobs = [Job(new_token(self._runners.device), stage, parameters, masks) for _ in pictures]
        return RequestWork(jobs, pictures, [job.token for job in jobs])

    def _tensor_work(self, request: Request, specs: Sequence[TensorSpec]) -> RequestWork:
        parameters = self._read_parameters(request.parameters)
        if parameters.tile_size:
            raise RefusalError("parameter", _NO_TILES_WITH_TENSORS)
        if self._detector.stages and self.stage in ("postprocess", "masks"):
            raise RefusalError("tensor", "a second stage needs the picture, so this step takes only tokens")
        jobs = []
        for slot, size in enumerate(read_sizes(request, self._serving.limits)):
            jobs.append(job := Job(new_token(self._runners.device), self.stage, parameters))
            job.size, job.tensors = size, read_tensors(request, specs, slot)
        return RequestWork(jobs, (), [job.token for job in jobs])

    def _tensor_outputs(self, specs: Sequence[TensorSpec], results: Sequence[Result]) -> Arrays:
        return {
            spec.name: np.frombuffer(
                b"".join([each.tensors[spec.name] for each in results]), spec.dtype
            ).reshape(len(results), *((-1,) if self._flat_outputs else spec.shape))
            for spec in specs
        }


def _noting_prompts(work: RequestWork, outcome: Results) -> Results:
    """An early reply has no results. It is given only for prompts that were recent already."""
    if work.jobs and not isinstance(outcome, BoxwrightError):
        _RECENT_PROMPTS.add(work.jobs[0].parameters.prompts)
    return outcome


class FusedFront(Front):
    stage = "fused"
    sends_pictures = True

    def _work(self, request: Request) -> RequestWork:
        return self._picture_work(request, "fused", contract.DET_MASKS in request.outputs)

    def _reply(self, work: RequestWork, results: list[Result]) -> Reply:
        return replies.all_outputs(self._results.found(results))


class PreprocessFront(Front):
    stage = "preprocess"
    sends_pictures = True

    def __init__(self, manifest: Manifest, runners: Runners, flat_outputs: bool) -> None:
        super().__init__(manifest, runners, flat_outputs)
        self._keeps_results = self.replies_early = flat_outputs

    def _work(self, request: Request) -> RequestWork:
        if not self._flat_outputs:
            return self._picture_work(request, "preprocess", masks=False)
        # No step can tell whether masks are wanted, so they are always made. Encoded, they take little room.
        return self._picture_work(request, "fused", self._has_masks)

    def _reply(self, work: RequestWork, results: list[Result]) -> Reply:
        sizes = [each.placement[:2] for each in results] or [each.size or (0, 0) for each in work.pictures]
        if self._flat_outputs:
            return {PIXELS: token_tensor([job.token for job in work.jobs])} | replies.size_output(sizes)
        return self._tensor_outputs([self._detector.pixels], results) | replies.size_output(sizes)


class EngineFront(Front):
    stage = "engine"

    def _work(self, request: Request) -> RequestWork | Arrays:
        pixels = request.inputs[PIXELS]
        if self._flat_outputs and tokens_in(pixels):
            return {spec.name: pixels.view(spec.dtype) for spec in self._detector.outputs}
        return self._tensor_work(request, [self._detector.pixels])

    def _reply(self, work: RequestWork, results: list[Result]) -> Reply:
        return self._tensor_outputs(self._detector.outputs, results)


class PostprocessFront(Front):
    stage = "postprocess"

    def __init__(self, manifest: Manifest, runners: Runners, flat_outputs: bool) -> None:
        super().__init__(manifest, runners, flat_outputs)
        self._keeps_results = self._has_masks

    def _work(self, request: Request) -> RequestWork:
        given = tokens_in(request.inputs[CANDIDATES])
        return RequestWork(collect=given) if given else self._tensor_work(request, self._detector.outputs[:1])

    def _reply(self, work: RequestWork, results: list[Result]) -> Reply:
        outputs = replies.box_outputs(self._results.found(results))
        if self._has_masks:
            outputs[KEPT] = replies.pad_rows(
                [self._results.kept(result)[:, :KEPT_COLUMNS] for result in results]
            )
        return outputs


class MasksFront(Front):
    stage = "masks"

    def _work(self, request: Request) -> RequestWork:
        candidates, *sources = self._detector.outputs
        if given := tokens_in(request.inputs[(sources or [candidates])[0].name]):
            return RequestWork(collect=given)
        work = self._tensor_work(request, sources)
        for job, rows in zip(work.jobs, request.inputs[KEPT], strict=True):
            job.tensors[KEPT] = read_kept(rows, candidates.shape[0])
        return work

    def _reply(self, work: RequestWork, results: list[Result]) -> Reply:
        return replies.mask_output(
            [result.masks or [] for result in results], any(result.cut_short for result in results)
        )


FRONTS: dict[Stage, type[Front]] = {
    front.stage: front for front in (FusedFront, PreprocessFront, EngineFront, PostprocessFront, MasksFront)
}
