"""A detector's Triton models: the fused one, and each step of the ensemble."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np

from boxwright.geometry import Placement, place
from boxwright.manifest import CANDIDATES, PIXELS, Limits, Stage
from boxwright.pictures import admit
from boxwright.pipeline import Found, Pipeline, to_found
from boxwright.refusal import RefusalError
from boxwright.serving.intake import Intake
from boxwright.serving.jobs import Job, Reply, Tally, read_thresholds
from boxwright.serving.replies import box_outputs, mask_output, pad_rows, size_output
from boxwright.wiring import KEPT
from boxwright.workspace import Workspace
from boxwright_client import contract
from boxwright_client.contract import Thresholds

_Outcome = TypeVar("_Outcome")


class DetectorHandler:
    def __init__(self, workspace: Workspace, stage: Stage) -> None:
        self._workspace = workspace
        self._stage = stage
        self._pipeline = Pipeline(workspace)
        self._tally = Tally()
        self._work = {
            "fused": self._fused,
            "preprocess": self._preprocess,
            "engine": self._engine,
            "postprocess": self._postprocess,
            "masks": self._masks,
        }[stage]

    def handle(self, jobs: Sequence[Job]) -> list[Reply]:
        return self._work(jobs)

    def warm_up(self) -> None:
        """ONNX Runtime and CUDA set things up on first use; that should not fall on a request."""
        recipe = self._workspace.detector.recipe
        if self._stage == "fused":
            grey = admit(np.full((recipe.height, recipe.width, 3), 128, np.uint8), Limits())
            self._pipeline.detect_batch([grey], [Thresholds()], [True])
        self.take_tally()

    def take_tally(self) -> Tally:
        tally, self._tally = self._tally, Tally()
        tally.stage_seconds = dict(self._workspace.stage_seconds)
        self._workspace.stage_seconds.clear()
        tally.decoder_fallbacks, self._workspace.decoder_fallbacks = self._workspace.decoder_fallbacks, 0
        return tally

    def is_usable(self) -> bool:
        return self._workspace.is_usable()

    def close(self) -> None:
        self._workspace.close()

    def _fused(self, jobs: Sequence[Job]) -> list[Reply]:
        intake = Intake(jobs, self._workspace.serving.limits)
        outcomes: list[Found | RefusalError] = []
        if intake.pictures:
            outcomes = self._pipeline.detect_batch(intake.pictures, intake.thresholds, intake.want_masks)
            self._tally.batch_sizes.append(len(outcomes))

        def outputs(results: list[Found], _: slice) -> dict[str, Any]:
            tensors = self._boxes(results) | size_output([found.image_size for found in results])
            masks = [found.masks for found in results if found.masks is not None]
            return tensors | mask_output(masks) if masks else tensors

        return [_reply(span, outcomes, outputs) for span in intake.spans]

    def _preprocess(self, jobs: Sequence[Job]) -> list[Reply]:
        intake = Intake(jobs, self._workspace.serving.limits)
        outcomes = self._workspace.preprocess(intake.pictures) if intake.pictures else []
        self._workspace.finish()

        def outputs(placements: list[Placement], span: slice) -> dict[str, Any]:
            sizes = size_output([placement[:2] for placement in placements])
            return {PIXELS: self._workspace.export(PIXELS, span), **sizes}

        return [_reply(span, outcomes, outputs) for span in intake.spans]

    def _engine(self, jobs: Sequence[Job]) -> list[Reply]:
        spans, placements, thresholds = self._receive(jobs, [PIXELS])
        self._workspace.infer(placements, thresholds)
        self._workspace.finish()
        self._tally.batch_sizes.append(len(placements))
        names = [spec.name for spec in self._workspace.detector.outputs]
        return [{name: self._workspace.export(name, span) for name in names} for span in spans]

    def _postprocess(self, jobs: Sequence[Job]) -> list[Reply]:
        spans, placements, thresholds = self._receive(jobs, [CANDIDATES])
        kept = self._workspace.select(thresholds)
        results = [to_found(rows, placement) for rows, placement in zip(kept, placements, strict=True)]
        if self._workspace.detector.masks:
            return [self._boxes(results[span]) | {KEPT: pad_rows(kept[span])} for span in spans]
        return [self._boxes(results[span]) for span in spans]

    def _masks(self, jobs: Sequence[Job]) -> list[Reply]:
        names = [spec.name for spec in self._workspace.detector.outputs if spec.name != CANDIDATES]
        spans, placements, _ = self._receive(jobs, names)
        kept = [rows[rows[:, 4] > 0] for job in jobs for rows in job.inputs[KEPT].as_numpy()]
        masks = self._workspace.masks(kept, placements)
        return [mask_output(masks[span]) for span in spans]

    def _receive(
        self, jobs: Sequence[Job], names: Sequence[str]
    ) -> tuple[list[slice], list[Placement], list[Thresholds]]:
        """Load an earlier step's tensors. Gives each job's slots, then each slot's settings."""
        recipe = self._workspace.detector.recipe
        sizes = [job.inputs[contract.IMAGE_SIZE].as_numpy().tolist() for job in jobs]
        placements = [place(recipe, *size) for job_sizes in sizes for size in job_sizes]
        thresholds = [
            read_thresholds(job.parameters) for job, own in zip(jobs, sizes, strict=True) for _ in own
        ]
        for name in names:
            self._workspace.load(name, [job.inputs[name] for job in jobs])
        stops = accumulate(map(len, sizes))
        return (
            [slice(stop - len(own), stop) for stop, own in zip(stops, sizes, strict=True)],
            placements,
            thresholds,
        )

    def _boxes(self, results: Sequence[Found]) -> dict[str, Any]:
        self._tally.detections += sum(len(found.scores) for found in results)
        return box_outputs(results)


def _reply(
    span: slice | RefusalError,
    outcomes: Sequence[_Outcome | RefusalError],
    outputs: Callable[[list[_Outcome], slice], dict[str, Any]],
) -> Reply:
    """A request fails as a whole when any of its pictures does."""
    if isinstance(span, RefusalError):
        return span
    results = []
    for outcome in outcomes[span]:
        if isinstance(outcome, RefusalError):
            return outcome
        results.append(outcome)
    return outputs(results, span)
