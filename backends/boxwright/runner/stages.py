"""Runs a batch of jobs: through every stage, or through the one stage that was sent real tensors."""

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError

import numpy as np

from boxwright.geometry import Placement, place
from boxwright.manifest import KEPT_COLUMNS, PIXELS, Stage, TensorSpec
from boxwright.pictures import Picture
from boxwright.pipeline.detection import Pipeline
from boxwright.pipeline.source_pixels import Selected
from boxwright.refusal import RefusalError
from boxwright.runner.messages import Job, Lost, Outcome, Refused, Result
from boxwright.wiring import KEPT
from boxwright.workspace import Workspace


def run_jobs(pipeline: Pipeline, jobs: Sequence[Job], pictures: Sequence[Picture]) -> Sequence[Outcome]:
    """The jobs are of one stage. Those of "fused" and "preprocess" have a picture each."""
    stage, workspace = jobs[0].stage, pipeline.workspace
    if jobs[0].parameters.tile_size:
        workspace.usage.batch_sizes.append(len(jobs))
        return [_tiled(pipeline, job, picture) for job, picture in zip(jobs, pictures, strict=True)]
    if stage == "fused":
        return start_whole(pipeline, jobs, pictures)()
    workspace.use_shape(0)  # the only one that a step's tensors have
    if stage == "preprocess":
        return _preprocess(workspace, pictures)
    return _LATER_STAGES[stage](
        workspace, jobs, [place(workspace.detector.recipe, *job.size) for job in jobs]
    )


def start_whole(
    pipeline: Pipeline, jobs: Sequence[Job], pictures: Sequence[Picture]
) -> Callable[[], list[Outcome]]:
    """Queues every stage of the jobs. The function that it gives waits for their outcomes."""
    finish = pipeline.start_batch(pictures, [job.parameters for job in jobs], [job.masks for job in jobs])
    pipeline.workspace.usage.batch_sizes.append(len(jobs))
    return lambda: list(map(_outcome, finish(), jobs))


def _tiled(pipeline: Pipeline, job: Job, picture: Picture) -> Outcome:
    try:
        return _outcome(pipeline.run_tiled(picture, job.parameters, job.masks), job)
    except CancelledError:
        return Lost("cancelled")


def _preprocess(workspace: Workspace, pictures: Sequence[Picture]) -> list[Outcome]:
    outcomes = workspace.preprocess(pictures)
    return [
        Result(each, tensors=tensors) if isinstance(each, Placement) else _outcome(each)
        for each, tensors in zip(outcomes, _read(workspace, [PIXELS], len(pictures)), strict=True)
    ]


def _engine(workspace: Workspace, jobs: Sequence[Job], placements: list[Placement]) -> list[Result]:
    _write(workspace, [workspace.detector.pixels], jobs)
    workspace.infer(placements, [job.parameters for job in jobs])
    workspace.usage.batch_sizes.append(len(jobs))
    outputs = _read(workspace, [spec.name for spec in workspace.detector.outputs], len(jobs))
    return [Result(placement, tensors=own) for placement, own in zip(placements, outputs, strict=True)]


def _postprocess(workspace: Workspace, jobs: Sequence[Job], placements: list[Placement]) -> list[Result]:
    _write(workspace, workspace.detector.outputs[:1], jobs)
    workspace.select([job.parameters for job in jobs])
    return [Result(each, kept.tobytes()) for each, kept in zip(placements, workspace.kept(), strict=True)]


def _masks(workspace: Workspace, jobs: Sequence[Job], placements: list[Placement]) -> list[Result]:
    _write(workspace, workspace.detector.outputs[1:], jobs)
    kept = [np.frombuffer(job.tensors[KEPT], np.float32).reshape(-1, KEPT_COLUMNS) for job in jobs]
    masks = workspace.masks(kept, placements)
    return [Result(placement, masks=own) for placement, own in zip(placements, masks, strict=True)]


_LATER_STAGES: dict[Stage, Callable[[Workspace, Sequence[Job], list[Placement]], list[Result]]] = {
    "engine": _engine,
    "postprocess": _postprocess,
    "masks": _masks,
}


def _write(workspace: Workspace, specs: Sequence[TensorSpec], jobs: Sequence[Job]) -> None:
    for spec in specs:
        values = [np.frombuffer(job.tensors[spec.name], spec.dtype).reshape(spec.shape) for job in jobs]
        workspace.write(spec.name, values)


def _read(workspace: Workspace, names: Sequence[str], images: int) -> list[dict[str, bytes]]:
    tensors = {name: workspace.read(name, images) for name in names}
    return [{name: values[slot].tobytes() for name, values in tensors.items()} for slot in range(images)]


def _outcome(each: Selected | RefusalError, job: Job | None = None) -> Outcome:
    if not isinstance(each, Selected):
        return Refused(each.cause, str(each))
    cut_short = each.cut_short or bool(job and job.picture and job.picture.has_more_pages)
    return Result(each.placement, each.kept.tobytes(), each.masks, cut_short=cut_short)
