"""The whole path from pictures to detections in one process, with or without Triton."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from boxwright.geometry import Placement, place, to_source
from boxwright.manifest import Device, Limits, read_manifest
from boxwright.pictures import Picture, Pixels, admit
from boxwright.refusal import RefusalError
from boxwright.workspace import Kept, Workspace, open_workspace
from boxwright_client.contract import Thresholds

_DEFAULT_THRESHOLDS = Thresholds()
_MADE_UP_ROWS = np.zeros((4, 7), np.float32)


class Found(NamedTuple):
    """One picture's detections, best first, in source pixels."""

    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]
    class_ids: NDArray[np.int32]
    image_size: tuple[int, int]
    masks: list[bytes] | None = None


def to_found(kept: Kept, placement: Placement, masks: list[bytes] | None = None) -> Found:
    boxes = to_source(kept[:, :4], placement)
    return Found(boxes, kept[:, 4].copy(), kept[:, 5].astype(np.int32), placement[:2], masks)


class Selected(NamedTuple):
    """A batch's results in network pixels, with an entry a picture. `kept` is valid until the next batch."""

    outcomes: Sequence[Placement | RefusalError]
    kept: Sequence[Kept]
    masks: Sequence[list[bytes] | None]

    def part(self, slots: slice) -> "Selected":
        return Selected(self.outcomes[slots], self.kept[slots], self.masks[slots])

    def found(self) -> list[Found | RefusalError]:
        return [
            to_found(rows, outcome, counts) if isinstance(outcome, Placement) else outcome
            for outcome, rows, counts in zip(self.outcomes, self.kept, self.masks, strict=True)
        ]


# Goes through the work of answering, with a made-up result, while a GPU runs the network on a lone picture.
# A lightly loaded worker's CPU caches are cold by each request, and the real answer then finds them warm.
Rehearsal = Callable[[Found], None]


class Pipeline:
    def __init__(self, workspace: Workspace, rehearse: Rehearsal | None = None) -> None:
        self.workspace = workspace
        self._rehearse = rehearse
        self._stand_in = place(workspace.detector.recipe, 1, 1)

    def detect_batch(
        self, pictures: Sequence[Picture], thresholds: Sequence[Thresholds], want_masks: Sequence[bool]
    ) -> list[Found | RefusalError]:
        """Up to `max_batch` pictures, each with its own settings. A bad one fails alone."""
        return self.run_batch(pictures, thresholds, want_masks).found()

    def run_batch(
        self, pictures: Sequence[Picture], thresholds: Sequence[Thresholds], want_masks: Sequence[bool]
    ) -> Selected:
        """The device's share of `detect_batch`."""
        outcomes = self.workspace.preprocess(pictures)
        placements = [outcome if isinstance(outcome, Placement) else self._stand_in for outcome in outcomes]
        with self.workspace.turn(len(placements)):
            self.workspace.infer(placements, thresholds)
            if self._rehearse and len(placements) == 1:
                self._rehearse(to_found(_MADE_UP_ROWS, placements[0]))
            kept = self.workspace.select(thresholds)
        masks: Sequence[list[bytes] | None] = [None] * len(kept)
        if self.workspace.detector.masks and any(want_masks):
            wanted = [rows if want else rows[:0] for rows, want in zip(kept, want_masks, strict=True)]
            made = self.workspace.masks(wanted, placements)
            masks = [counts if want else None for counts, want in zip(made, want_masks, strict=True)]
        return Selected(outcomes, kept, masks)

    def warm_up(self) -> None:
        """ONNX Runtime and CUDA set things up on first use; that should not fall on a request."""
        recipe = self.workspace.detector.recipe
        grey = admit(np.full((recipe.height, recipe.width, 3), 128, np.uint8), Limits())
        self.detect_batch([grey], [_DEFAULT_THRESHOLDS], [True])
        self.workspace.take_totals()

    def detect(
        self,
        pictures: Sequence[bytes | Pixels],
        thresholds: Thresholds = _DEFAULT_THRESHOLDS,
        masks: bool = False,
    ) -> list[Found]:
        """Any number of encoded files or RGB arrays. A bad one raises InvalidInputError."""
        serving = self.workspace.serving
        results = []
        for start in range(0, len(pictures), serving.max_batch):
            batch = [
                admit(content, serving.limits) for content in pictures[start : start + serving.max_batch]
            ]
            for outcome in self.detect_batch(batch, [thresholds] * len(batch), [masks] * len(batch)):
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
