"""The whole path from pictures to detections in one process, with or without Triton."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from boxwright.devices import open_workspace
from boxwright.geometry import Placement, Rectangle, place, to_source, unmoved
from boxwright.manifest import Device, Limits, SecondStage, read_manifest
from boxwright.pictures import Picture, admit, within_budget
from boxwright.pipeline import tiling
from boxwright.pipeline.source_pixels import Found, to_found
from boxwright.pipeline.tiling import Tile, TileMerger
from boxwright.refusal import RefusalError
from boxwright.selection import for_labels
from boxwright.usage import Usage
from boxwright.workspace import DecodedPicture, Kept, Region, Workspace, whole
from boxwright_client.contract import Parameters
from boxwright_client.pixel_values import Pixels

_SKIPPED = (-1, 0)  # the class and score of a box that the second stage does not look at


class Selected(NamedTuple):
    """One picture's result in network pixels. `kept` is valid until the workspace's next batch."""

    kept: Kept
    placement: Placement
    masks: list[bytes] | None
    cut_short: bool = False  # the model ran out of rows, so there may be more objects


class Pipeline:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        # For the watchdog: a tiled picture is slow, but has not hung while it starts new passes.
        self.last_pass_at = 0.0
        self.is_cancelled = False  # set by another thread, to end `run_tiled` with CancelledError
        # By shape: the placement for the slot of a refused picture.
        self._stand_ins = [place(detector.recipe, 1, 1) for detector in workspace.shapes]

    def start_batch(
        self, pictures: Sequence[Picture], parameters: Sequence[Parameters], want_masks: Sequence[bool]
    ) -> Callable[[], list[Selected | RefusalError]]:
        """Queue as many pictures as the workspace has slots. The function given waits for their results."""
        shape = self._only_shape(pictures)
        if shape is None or self.workspace.detector.second_stage:
            return partial(self._decoded_first, pictures, parameters, want_masks)
        self.workspace.use_shape(shape)
        stand_in = self._stand_ins[shape]
        outcomes = self.workspace.start_preprocessing(pictures)
        placements = [outcome if isinstance(outcome, Placement) else stand_in for outcome in outcomes]
        selected = self._start_detector(placements, parameters, want_masks)

        def finish() -> list[Selected | RefusalError]:
            results = selected()
            if damaged := self.workspace.damaged():
                again = [
                    picture._replace(is_plain_jpeg=False) if slot in damaged else picture
                    for slot, picture in enumerate(pictures)
                ]
                return self.start_batch(again, parameters, want_masks)()
            return [
                each if isinstance(outcome, Placement) else outcome
                for outcome, each in zip(outcomes, results, strict=True)
            ]

        return finish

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
        for shape, some in self._tile_batches(tiles):
            if self.is_cancelled:
                raise CancelledError
            workspace.use_shape(shape)
            placements = workspace.resample([Region(decoded, tile.area) for tile in some])
            self._queue_network(placements, [merger.tile_parameters] * len(some))
            merger.add(some, placements, workspace.kept())
        kept, masks = merger.merge(height, width)
        merged = Selected(kept, unmoved(height, width), masks, merger.cut_short)
        return _with_second_classes(self.workspace, [decoded], [merged])[0]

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
        for detector in self.workspace.shapes:
            grey = admit(np.full(detector.pixels.shape, 128, np.uint8), Limits())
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

    def _only_shape(self, pictures: Sequence[Picture]) -> int | None:
        """None if they have several shapes, or if one's is not known until it is decoded."""
        if len(self.workspace.shapes) == 1:
            return 0
        sizes = {picture.size for picture in pictures}
        shapes = {self.workspace.shape_for(*size) if size else None for size in sizes}
        return shapes.pop() if len(shapes) == 1 else None

    def _tile_batches(self, tiles: Sequence[Tile]) -> Iterator[tuple[int, list[Tile]]]:
        workspace = self.workspace
        for shape, alike in groupby(
            tiles, lambda tile: workspace.shape_for(tile.area.height, tile.area.width)
        ):
            while some := list(islice(alike, workspace.slots)):
                yield shape, some

    def _queue_network(self, placements: Sequence[Placement], parameters: Sequence[Parameters]) -> None:
        self.last_pass_at = time.monotonic()
        self.workspace.infer(placements, parameters)
        self.workspace.select(parameters)

    def _start_detector(
        self, placements: Sequence[Placement], parameters: Sequence[Parameters], want_masks: Sequence[bool]
    ) -> Callable[[], list[Selected]]:
        """Queues the network, the selection and the masks. The function given waits for them."""
        workspace = self.workspace
        self._queue_network(placements, parameters)
        needs_masks = workspace.detector.masks and any(want_masks)
        masks_of = workspace.queue_masks(placements, want_masks) if needs_masks else None

        def selected() -> list[Selected]:
            kept = workspace.kept()
            masks: Sequence[list[bytes] | None] = [None] * len(kept)
            if masks_of:
                made = masks_of(
                    [rows if want else rows[:0] for rows, want in zip(kept, want_masks, strict=True)]
                )
                masks = [counts if want else None for counts, want in zip(made, want_masks, strict=True)]
            return list(map(Selected, kept, placements, masks, workspace.cut_short(parameters, kept)))

        return selected

    def _decoded_first(
        self, pictures: Sequence[Picture], parameters: Sequence[Parameters], want_masks: Sequence[bool]
    ) -> list[Selected | RefusalError]:
        """The decoded pictures outlast a pass of the detector, so it takes only as many as fit the budget."""
        outcomes: list[Selected | RefusalError] = []
        for run in within_budget(pictures, self.workspace.serving.limits.decode_budget_bytes):
            outcomes += self._all_passes(pictures[run], parameters[run], want_masks[run])
        return outcomes

    def _all_passes(
        self, pictures: Sequence[Picture], parameters: Sequence[Parameters], want_masks: Sequence[bool]
    ) -> list[Selected | RefusalError]:
        decoded = self.workspace.decode(pictures)
        good = {at: each for at, each in enumerate(decoded) if not isinstance(each, RefusalError)}
        shapes = {at: self.workspace.shape_for(*each.shape[:2]) for at, each in good.items()}
        selected: dict[int, Selected] = {}
        for shape in set(shapes.values()):
            alike = [at for at in good if shapes[at] == shape]
            self.workspace.use_shape(shape)
            placements = self.workspace.resample([whole(good[at]) for at in alike])
            asked = [parameters[at] for at in alike], [want_masks[at] for at in alike]
            for at, each in zip(alike, self._start_detector(placements, *asked)(), strict=True):
                selected[at] = each._replace(kept=each.kept.copy())  # to outlast the next pass
        in_order = [selected[at] for at in good]
        results = _with_second_classes(self.workspace, list(good.values()), in_order) if good else []
        return [each if isinstance(each, RefusalError) else results.pop(0) for each in decoded]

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


def _with_second_classes(
    workspace: Workspace, pictures: Sequence[DecodedPicture], selected: list[Selected]
) -> list[Selected]:
    """Classifies the kept boxes of all pictures in shared batches, and adds the answers to their rows."""
    stage = workspace.detector.second_stage
    if stage is None:
        return selected
    kept = [each.kept for each in selected]
    regions: list[Region] = []
    is_wanted = []
    for picture, (rows, placement, *_) in zip(pictures, selected, strict=True):
        boxes = to_source(rows[:, :4], placement)
        is_wanted.append(_wanted(stage, boxes, rows[:, 5]))
        corners = (boxes[is_wanted[-1]].astype(float) + 0.5).astype(int)
        regions += [
            Region(picture, Rectangle(left, top, right - left, bottom - top))
            for left, top, right, bottom in corners.tolist()
        ]
    answers = np.full((sum(map(len, kept)), 2), _SKIPPED, np.float32)
    if regions:
        best = workspace.classify(regions)
        without_scores = {id(regions[at].picture) for at in np.flatnonzero(best[:, 1] == 0)}
        workspace.usage.count("non_finite_images", len(without_scores))
        answers[np.concatenate(is_wanted)] = np.where(best[:, 1:] > 0, best, _SKIPPED)
    shares = np.split(answers, np.cumsum([len(rows) for rows in kept])[:-1])
    return [
        each._replace(kept=np.hstack([each.kept, own])) for each, own in zip(selected, shares, strict=True)
    ]


def _wanted(
    stage: SecondStage, boxes: NDArray[np.float32], classes: NDArray[np.float32]
) -> NDArray[np.bool_]:
    has_pixels = np.asarray((boxes[:, 2:] - boxes[:, :2] >= 1).all(axis=1))
    return has_pixels if stage.class_ids is None else has_pixels & np.isin(classes, stage.class_ids)
