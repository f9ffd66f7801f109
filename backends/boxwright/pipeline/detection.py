"""The whole path from pictures to detections in one process, with or without Triton."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager
from itertools import groupby, islice
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from boxwright.cpu.text_encoder import TextEncoder, open_text_encoder
from boxwright.devices import open_workspace
from boxwright.geometry import Placement, is_too_long, place, unmoved
from boxwright.manifest import Device, Limits, read_manifest
from boxwright.pictures import Picture, admit, within_budget
from boxwright.pipeline import tiling
from boxwright.pipeline.chain import Chain, Passes, completed
from boxwright.pipeline.source_pixels import Found, RowReader, Selected
from boxwright.pipeline.tiling import Tile, TileMerger
from boxwright.prompts import for_detector
from boxwright.refusal import RefusalError
from boxwright.usage import Usage
from boxwright.workspace import Region, Workspace, whole
from boxwright_client.contract import Parameters
from boxwright_client.pixel_values import Pixels


class Pipeline:
    def __init__(self, workspace: Workspace, encoder: TextEncoder | None = None) -> None:
        """Only `detect` needs the `encoder` of a model that reads text."""
        self.workspace, self._encoder = workspace, encoder
        # For the watchdog: a tiled picture is slow, but has not hung while it starts new passes.
        self.last_pass_at = 0.0
        self.is_cancelled = False  # set by another thread, to end `run_tiled` with CancelledError
        # By shape: the placement for the slot of a refused picture.
        self._stand_ins = [place(detector.recipe, 1, 1) for detector in workspace.shapes]
        self._rows = RowReader(workspace.model)
        self._chain = Chain(workspace, self._note_pass) if workspace.model.stages else None
        # Whether the batch that was started has more to queue, once the device has done what is queued.
        self.has_passes_left = False
        self._passes: Passes[list[Selected | RefusalError]]
        self._outcomes: list[Selected | RefusalError] = []

    def start_batch(
        self, pictures: Sequence[Picture], parameters: Sequence[Parameters], want_masks: Sequence[bool]
    ) -> Callable[[], list[Selected | RefusalError]]:
        """Queue as many pictures as the workspace has slots. The function given waits for their results."""
        shape = self._only_shape(pictures)
        if shape is None or self._chain:
            self._passes = self._decoded_first(pictures, parameters, want_masks)
            self.next_pass()
            return self._finish_passes
        self.workspace.use_shape(shape)
        stand_in = self._stand_ins[shape]
        outcomes = self.workspace.start_preprocessing(pictures)
        placements = [outcome if isinstance(outcome, Placement) else stand_in for outcome in outcomes]
        selected = self._start_detector(placements, parameters, want_masks)

        def finish() -> list[Selected | RefusalError]:
            results = selected()
            if damaged := self.workspace.damaged():
                return self.start_batch(_for_the_cpu(pictures, damaged), parameters, want_masks)()
            return [
                each if isinstance(outcome, Placement) else outcome
                for outcome, each in zip(outcomes, results, strict=True)
            ]

        return finish

    def next_pass(self) -> None:
        """Takes the last pass's results, and queues the next. It waits only if the device is not yet idle."""
        self.has_passes_left = False
        try:
            next(self._passes)
        except StopIteration as end:
            self._outcomes = end.value
        else:
            self.has_passes_left = True

    def run_tiled(
        self, picture: Picture, parameters: Parameters, want_masks: bool
    ) -> Selected | RefusalError:
        workspace = self.workspace
        (decoded,) = workspace.decode([picture])
        if isinstance(decoded, RefusalError):
            return decoded
        height, width = decoded.shape[:2]
        tiles = list(tiling.tiles_of(height, width, parameters.tile_size))
        asked = self._chain.for_first_detector(parameters) if self._chain else parameters
        merger = TileMerger(workspace, asked, want_masks and bool(workspace.detector.masks))
        for shape, some in self._tile_batches(tiles):
            if self.is_cancelled:
                raise CancelledError
            workspace.use_shape(shape)
            placements = workspace.resample([Region(decoded, *tile.area) for tile in some])
            self._queue_network(placements, [merger.tile_parameters] * len(some))
            merger.add(some, placements, workspace.kept())
        kept, masks = merger.merge(height, width)
        merged = Selected(kept, unmoved(height, width), masks, merger.cut_short)
        if not self._chain:
            return merged
        return completed(self._chain.run([decoded], [merged], [parameters], [want_masks]))[0]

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
        detector, limits = self.workspace.model, self.workspace.serving.limits
        admitted = [admit(content, limits) for content in pictures]
        parameters = for_detector(parameters or Parameters(), detector)
        if self._encoder:
            parameters = parameters._replace(
                prompt_vectors=b"".join(self._encoder.vectors(parameters.prompts))
            )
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

    def _note_pass(self) -> None:
        self.last_pass_at = time.monotonic()

    def _finish_passes(self) -> list[Selected | RefusalError]:
        while self.has_passes_left:
            self.next_pass()
        return self._outcomes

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
            cut_short, recipe = workspace.cut_short(parameters, kept), workspace.detector.recipe
            if recipe.resize == "fit_height":
                cut_short = [is_too_long(recipe, *placement[:2]) for placement in placements]
            return list(map(Selected, kept, placements, masks, cut_short))

        return selected

    def _decoded_first(
        self, pictures: Sequence[Picture], parameters: Sequence[Parameters], want_masks: Sequence[bool]
    ) -> Passes[list[Selected | RefusalError]]:
        """The decoded pictures outlast a pass of the detector, so it takes only as many as fit the budget."""
        outcomes: list[Selected | RefusalError] = []
        for run in within_budget(pictures, self.workspace.serving.limits.decode_budget_bytes):
            outcomes += yield from self._all_passes(pictures[run], parameters[run], want_masks[run])
        return outcomes

    def _all_passes(
        self, pictures: Sequence[Picture], parameters: Sequence[Parameters], want_masks: Sequence[bool]
    ) -> Passes[list[Selected | RefusalError]]:
        workspace, chain = self.workspace, self._chain
        decoded = workspace.decode(pictures, provisional=True)
        good = {at: each for at, each in enumerate(decoded) if not isinstance(each, RefusalError)}
        shapes = {at: workspace.shape_for(*each.shape[:2]) for at, each in good.items()}
        asked = list(map(chain.for_first_detector, parameters)) if chain else parameters
        selected: dict[int, Selected] = {}
        for shape in set(shapes.values()):
            alike = [at for at in good if shapes[at] == shape]
            workspace.use_shape(shape)
            placements = workspace.resample([whole(good[at]) for at in alike])
            finish = self._start_detector(
                placements, [asked[at] for at in alike], [want_masks[at] for at in alike]
            )
            yield
            for at, each in zip(alike, finish(), strict=True):
                selected[at] = each._replace(kept=each.kept.copy())  # to outlast the next pass
            if damaged := workspace.damaged():
                return (yield from self._all_passes(_for_the_cpu(pictures, damaged), parameters, want_masks))
        results = [selected[at] for at in good]
        if chain and good:
            own = [parameters[at] for at in good], [want_masks[at] for at in good]
            results = yield from chain.run(list(good.values()), results, *own)
        return [each if isinstance(each, RefusalError) else results.pop(0) for each in decoded]

    def _found(self, outcome: Selected | RefusalError) -> Found | RefusalError:
        return self._rows.found(*outcome) if isinstance(outcome, Selected) else outcome


@contextmanager
def open_pipeline(folder: Path, device: Device | None = None) -> Iterator[Pipeline]:
    """Open a folder that holds a manifest and its graphs, on its own device unless told otherwise."""
    manifest = read_manifest(folder)
    if device:
        manifest = replace(manifest, serving=replace(manifest.serving, device=device))
    with closing(open_workspace(manifest, folder)) as workspace:
        yield Pipeline(workspace, open_text_encoder(manifest.detector, folder))


def _for_the_cpu(pictures: Sequence[Picture], damaged: Sequence[int]) -> list[Picture]:
    return [
        picture._replace(is_plain_jpeg=False) if slot in damaged else picture
        for slot, picture in enumerate(pictures)
    ]
