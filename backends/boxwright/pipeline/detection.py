"""The whole path from pictures to detections in one process, with or without Triton."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from boxwright.devices import open_workspace
from boxwright.geometry import Placement, place, unmoved
from boxwright.manifest import Device, Limits, read_manifest
from boxwright.pictures import Picture, admit, within_budget
from boxwright.pipeline import tiling
from boxwright.pipeline.second_stage import with_second_classes
from boxwright.pipeline.source_pixels import Found, to_found
from boxwright.pipeline.tiling import TileMerger
from boxwright.refusal import RefusalError
from boxwright.selection import for_labels
from boxwright.usage import Usage
from boxwright.workspace import DecodedPicture, Kept, Region, Workspace, whole
from boxwright_client.contract import Parameters
from boxwright_client.pixel_values import Pixels


class Selected(NamedTuple):
    """One picture's result in network pixels. `kept` is valid until the workspace's next batch."""

    kept: Kept
    placement: Placement
    masks: list[bytes] | None
    cut_short: bool = False  # the model ran out of rows, so there may be more objects


class Pipeline:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        # A tiled picture takes many passes of the network, which are no sign of a hang.
        self.last_pass_at = 0.0
        self.is_cancelled = False  # set by another thread, to end `run_tiled` with CancelledError
        self._stand_in = place(workspace.detector.recipe, 1, 1)

    def start_batch(
        self, pictures: Sequence[Picture], parameters: Sequence[Parameters], want_masks: Sequence[bool]
    ) -> Callable[[], list[Selected | RefusalError]]:
        """Queue as many pictures as the workspace has slots. The function given waits for their results."""
        if self.workspace.detector.second_stage:
            return partial(self._two_stages, pictures, parameters, want_masks)
        outcomes = self.workspace.preprocess(pictures)
        placements = [outcome if isinstance(outcome, Placement) else self._stand_in for outcome in outcomes]
        self._queue_network(placements, parameters)
        selected = partial(self._selected, placements, parameters, want_masks)
        return lambda: [
            each if isinstance(outcome, Placement) else outcome
            for outcome, each in zip(outcomes, selected(), strict=True)
        ]

    def run_tiled(
        self, picture: Picture, parameters: Parameters, want_masks: bool
    ) -> Selected | RefusalError:
        workspace = self.workspace
        (decoded,) = workspace.decode([picture])
        if isinstance(decoded, RefusalError):
            return decoded
        height, width = decoded.shape[:2]
        tiles = list(tiling.tiles_of(height, width, parameters.tile_size))
        merger = TileMerger(workspace, parameters, want_masks and bool(workspace.detector.masks))
        for start in range(0, len(tiles), workspace.slots):
            if self.is_cancelled:
                raise CancelledError
            some = tiles[start : start + workspace.slots]
            placements = workspace.resample([Region(decoded, tile.area) for tile in some])
            self._queue_network(placements, [merger.tile_parameters] * len(some))
            merger.add(some, placements, workspace.kept())
        kept, masks = merger.merge(height, width)
        merged = Selected(kept, unmoved(height, width), masks, merger.cut_short)
        return self._classified([decoded], [merged])[0]

    def detect_batch(
        self, pictures: Sequence[Picture], parameters: Sequence[Parameters], want_masks: Sequence[bool]
    ) -> list[Found | RefusalError]:
        """Pictures that each have their own parameters. A bad one fails alone."""
        results: list[Found | RefusalError] = []
        for start in range(0, len(pictures), self.workspace.slots):
            part = slice(start, start + self.workspace.slots)
            results += map(
                self._found, self.start_batch(pictures[part], parameters[part], want_masks[part])()
            )
        return results

    def warm_up(self) -> None:
        """ONNX Runtime and CUDA set things up on first use; that should not fall on a request."""
        recipe = self.workspace.detector.recipe
        grey = admit(np.full((recipe.height, recipe.width, 3), 128, np.uint8), Limits())
        self.detect_batch([grey], [Parameters()], [True])
        self.workspace.take_usage(Usage())

    def detect(
        self, pictures: Sequence[bytes | Pixels], parameters: Parameters | None = None, masks: bool = False
    ) -> list[Found]:
        """Any number of encoded files or RGB arrays. A bad one raises InvalidInputError."""
        detector, limits = self.workspace.detector, self.workspace.serving.limits
        admitted = [admit(content, limits) for content in pictures]
        parameters = for_labels(parameters or Parameters(), detector.labels)
        if parameters.tile_size:
            tiling.check_tiles(detector, admitted, parameters.tile_size)
            outcomes = [self._found(self.run_tiled(each, parameters, masks)) for each in admitted]
        else:
            outcomes = self.detect_batch(admitted, [parameters] * len(admitted), [masks] * len(admitted))
        results = []
        for outcome in outcomes:
            if isinstance(outcome, RefusalError):
                raise outcome
            results.append(outcome)
        return results

    def _queue_network(self, placements: Sequence[Placement], parameters: Sequence[Parameters]) -> None:
        self.last_pass_at = time.monotonic()
        self.workspace.infer(placements, parameters)
        self.workspace.select(parameters)

    def _selected(
        self, placements: Sequence[Placement], parameters: Sequence[Parameters], want_masks: Sequence[bool]
    ) -> list[Selected]:
        kept = self.workspace.kept()
        masks: Sequence[list[bytes] | None] = [None] * len(kept)
        if self.workspace.detector.masks and any(want_masks):
            wanted = [rows if want else rows[:0] for rows, want in zip(kept, want_masks, strict=True)]
            made = self.workspace.masks(wanted, placements)
            masks = [counts if want else None for counts, want in zip(made, want_masks, strict=True)]
        return list(map(Selected, kept, placements, masks, self.workspace.cut_short(parameters, kept)))

    def _two_stages(
        self, pictures: Sequence[Picture], parameters: Sequence[Parameters], want_masks: Sequence[bool]
    ) -> list[Selected | RefusalError]:
        """The decoded pictures must outlast the detector, so it takes only as many as fit the budget."""
        outcomes: list[Selected | RefusalError] = []
        for run in within_budget(pictures, self.workspace.serving.limits.decode_budget_bytes):
            outcomes += self._both_networks(pictures[run], parameters[run], want_masks[run])
        return outcomes

    def _both_networks(
        self, pictures: Sequence[Picture], parameters: Sequence[Parameters], want_masks: Sequence[bool]
    ) -> list[Selected | RefusalError]:
        decoded = self.workspace.decode(pictures)
        good = {at: each for at, each in enumerate(decoded) if not isinstance(each, RefusalError)}
        results: list[Selected] = []
        if good:
            placements = self.workspace.resample(list(map(whole, good.values())))
            own_parameters = [parameters[at] for at in good]
            self._queue_network(placements, own_parameters)
            selected = self._selected(placements, own_parameters, [want_masks[at] for at in good])
            results = self._classified(list(good.values()), selected)
        return [each if isinstance(each, RefusalError) else results.pop(0) for each in decoded]

    def _classified(self, pictures: Sequence[DecodedPicture], selected: Sequence[Selected]) -> list[Selected]:
        kept, placements, *rest = zip(*selected, strict=True)
        return list(
            map(Selected, with_second_classes(self.workspace, pictures, kept, placements), placements, *rest)
        )

    def _found(self, outcome: Selected | RefusalError) -> Found | RefusalError:
        if not isinstance(outcome, Selected):
            return outcome
        kept, placement, masks, cut_short = outcome
        return to_found(kept, placement, masks, self.workspace.detector.served_fields, cut_short)


@contextmanager
def open_pipeline(folder: Path, device: Device | None = None) -> Iterator[Pipeline]:
    """Open a folder that holds a manifest and its graphs, on its own device unless told otherwise."""
    manifest = read_manifest(folder)
    if device:
        manifest = replace(manifest, serving=replace(manifest.serving, device=device))
    with closing(open_workspace(manifest, folder)) as workspace:
        yield Pipeline(workspace)
