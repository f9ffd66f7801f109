"""The whole path from pictures to detections in one process, with or without Triton."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from boxwright.devices import open_workspace
from boxwright.found import Found as Found
from boxwright.found import to_found
from boxwright.geometry import Placement, place
from boxwright.manifest import Device, Limits, read_manifest
from boxwright.pictures import Picture, Pixels, admit
from boxwright.refusal import RefusalError
from boxwright.selection import Selection
from boxwright.usage import Usage
from boxwright.workspace import Kept, Workspace
from boxwright_client.contract import Thresholds

_DEFAULT_THRESHOLDS = Thresholds()


class Selected(NamedTuple):
    """One picture's result in network pixels. `kept` is valid until the workspace's next batch."""

    kept: Kept
    placement: Placement
    masks: list[bytes] | None


class Pipeline:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self._stand_in = place(workspace.detector.recipe, 1, 1)

    def start_batch(
        self, pictures: Sequence[Picture], thresholds: Sequence[Selection], want_masks: Sequence[bool]
    ) -> Callable[[], list[Selected | RefusalError]]:
        """Queue as many pictures as the workspace has slots. The function given waits for their results."""
        outcomes = self.workspace.preprocess(pictures)
        placements = [outcome if isinstance(outcome, Placement) else self._stand_in for outcome in outcomes]
        self.workspace.infer(placements, thresholds)
        self.workspace.select(thresholds)
        return partial(self._finish_batch, outcomes, placements, want_masks)

    def _finish_batch(
        self,
        outcomes: Sequence[Placement | RefusalError],
        placements: Sequence[Placement],
        want_masks: Sequence[bool],
    ) -> list[Selected | RefusalError]:
        kept = self.workspace.kept()
        masks: Sequence[list[bytes] | None] = [None] * len(kept)
        if self.workspace.detector.masks and any(want_masks):
            wanted = [rows if want else rows[:0] for rows, want in zip(kept, want_masks, strict=True)]
            made = self.workspace.masks(wanted, placements)
            masks = [counts if want else None for counts, want in zip(made, want_masks, strict=True)]
        return [
            Selected(rows, outcome, counts) if isinstance(outcome, Placement) else outcome
            for outcome, rows, counts in zip(outcomes, kept, masks, strict=True)
        ]

    def detect_batch(
        self, pictures: Sequence[Picture], thresholds: Sequence[Thresholds], want_masks: Sequence[bool]
    ) -> list[Found | RefusalError]:
        """Pictures that each have their own settings. A bad one fails alone."""
        results: list[Found | RefusalError] = []
        fields = self.workspace.detector.served_fields
        for start in range(0, len(pictures), self.workspace.slots):
            part = slice(start, start + self.workspace.slots)
            results += [
                to_found(*outcome, fields) if isinstance(outcome, Selected) else outcome
                for outcome in self.start_batch(pictures[part], thresholds[part], want_masks[part])()
            ]
        return results

    def warm_up(self) -> None:
        """ONNX Runtime and CUDA set things up on first use; that should not fall on a request."""
        recipe = self.workspace.detector.recipe
        grey = admit(np.full((recipe.height, recipe.width, 3), 128, np.uint8), Limits())
        self.detect_batch([grey], [_DEFAULT_THRESHOLDS], [True])
        self.workspace.take_usage(Usage())

    def detect(
        self,
        pictures: Sequence[bytes | Pixels],
        thresholds: Thresholds = _DEFAULT_THRESHOLDS,
        masks: bool = False,
    ) -> list[Found]:
        """Any number of encoded files or RGB arrays. A bad one raises InvalidInputError."""
        admitted = [admit(content, self.workspace.serving.limits) for content in pictures]
        results = []
        for outcome in self.detect_batch(admitted, [thresholds] * len(admitted), [masks] * len(admitted)):
            if isinstance(outcome, RefusalError):
                raise outcome
            results.append(outcome)
        return results


@contextmanager
def open_pipeline(folder: Path, device: Device | None = None) -> Iterator[Pipeline]:
    """Open a folder that holds a manifest and its graphs, on its own device unless told otherwise."""
    manifest = read_manifest(folder)
    if device:
        manifest = replace(manifest, serving=replace(manifest.serving, device=device))
    with closing(open_workspace(manifest, folder)) as workspace:
        yield Pipeline(workspace)
