"""A detector's Triton models: the fused one, and each step of the ensemble."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from boxwright.geometry import Placement, place
from boxwright.manifest import CANDIDATES, PIXELS, Stage
from boxwright.pipeline import Found, Pipeline, Rehearsal, to_found
from boxwright.refusal import RefusalError
from boxwright.serving.fused import fused_replies
from boxwright.serving.intake import Intake
from boxwright.serving.jobs import Job, Reply, Tally, read_thresholds
from boxwright.serving.replies import box_outputs, mask_output, pad_rows, size_output
from boxwright.wiring import KEPT
from boxwright.workspace import Workspace
from boxwright_client import contract
from boxwright_client.contract import Thresholds
from boxwright_client.errors import BoxwrightError


class DetectorHandler:
    def __init__(self, workspace: Workspace, stage: Stage, rehearse: Rehearsal | None = None) -> None:
        self._workspace = workspace
        self._stage = stage
        self._pipeline = Pipeline(workspace, rehearse)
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
        if self._stage == "fused":
            self._pipeline.warm_up()

    def take_tally(self) -> Tally:
        tally, self._tally = self._tally, Tally()
        tally.add(*self._workspace.take_totals())
        return tally

    def is_usable(self) -> bool:
        return self._workspace.is_usable()

    def close(self) -> None:
        self._workspace.close()

    def _fused(self, jobs: Sequence[Job]) -> list[Reply]:
        return fused_replies(Intake(jobs, self._workspace.serving.limits), self._pipeline, self._tally)

    def _preprocess(self, jobs: Sequence[Job]) -> list[Reply]:
        intake = Intake(jobs, self._workspace.serving.limits)
        placed = intake.by_job(self._workspace.preprocess(intake.pictures))
        pairs = zip(intake.spans, placed, strict=True)
        passed = [span for span, own in pairs if isinstance(span, slice) and isinstance(own, list)]
        pixels = iter(self._workspace.export([PIXELS], passed))
        return [
            own if isinstance(own, RefusalError) else next(pixels) | size_output([where[:2] for where in own])
            for own in placed
        ]

    def _engine(self, jobs: Sequence[Job]) -> list[Reply]:
        spans, placements, thresholds = self._receive(jobs, [PIXELS])
        self._workspace.infer(placements, thresholds)
        self._tally.batch_sizes.append(len(placements))
        return list(self._workspace.export([spec.name for spec in self._workspace.detector.outputs], spans))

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
        candidates = self._workspace.detector.outputs[0].shape[0]
        if not all(((rows[:, 6] >= 0) & (rows[:, 6] < candidates)).all() for rows in kept):
            raise BoxwrightError(f"{KEPT} names a candidate that does not exist")
        masks = self._workspace.masks(kept, placements)
        return [mask_output(masks[span]) for span in spans]

    def _receive(
        self, jobs: Sequence[Job], names: Sequence[str]
    ) -> tuple[list[slice], list[Placement], list[Thresholds]]:
        """Load an earlier step's tensors. Gives each job's slots, then each slot's settings."""
        recipe = self._workspace.detector.recipe
        sizes = [job.inputs[contract.IMAGE_SIZE].as_numpy().tolist() for job in jobs]
        # Clients can call a step directly, and the kernels trust these sizes.
        most = self._workspace.serving.limits.max_image_pixels
        if not all(height > 0 and 0 < height * width <= most for own in sizes for height, width in own):
            raise BoxwrightError(f"{contract.IMAGE_SIZE} is out of range")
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
