"""A batch on the GPU. Work is queued on one stream, and the host waits only for results."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxwright import sizing
from boxwright.cuda.decoding.decoder import PictureDecoder
from boxwright.cuda.driver import cu
from boxwright.cuda.engines.network import CudaNetwork, Engines, WorkingMemory
from boxwright.cuda.kernels.compiler import compile_source
from boxwright.cuda.kernels.letterbox import Letterbox
from boxwright.cuda.kernels.masks import MaskEncoder
from boxwright.cuda.kernels.select import ColumnCopier, FinalSelect, Suppressor
from boxwright.cuda.kernels.upright import UprightCutter
from boxwright.cuda.loading import ModelEngines, load_within_memory
from boxwright.cuda.memory import Address, DeviceArray, DevicePicture, GrowingBuffers
from boxwright.cuda.probe import find_gpus
from boxwright.cuda.stream import CudaStream, StageClock
from boxwright.geometry import Placement
from boxwright.manifest import CANDIDATES, PIXELS, Detector, Manifest
from boxwright.pictures import DeviceFrame, Picture, within_budget
from boxwright.refusal import RefusalError
from boxwright.usage import Usage
from boxwright.workspace import Kept, Region, Workspace, whole
from boxwright_client.contract import Parameters
from boxwright_client.errors import BoxwrightError

# A batch size that every lane has in the further shapes, since any may be given a rare shape's pictures.
_FEW_IMAGES = 2
# Sleeping through a batch frees a core, but waking takes up to 0.4 ms, which a small batch would notice.
_IMAGES_WORTH_A_SLEEP = 8
# Decoded pictures that keep the JPEG engines busy. More at once would only take memory.
_ENOUGH_DECODED_BYTES = 64_000_000
# Buffers for pictures of up to this many pixels are small enough to keep.
_USUAL_PIXELS = 1_000_000


class CudaShape:
    """A lane's network in one of its shapes, or a stage's, with the kernels that come before and after it."""

    def __init__(
        self,
        stream: CudaStream,
        detector: Detector,
        engines: Engines,
        sizes: Sequence[int],
        first: "CudaShape | None" = None,
    ) -> None:
        """It works in the memory of the `first` shape, as a lane has one batch at a time."""
        self._stream, self._detector = stream, detector
        self.memory: WorkingMemory = first.memory if first else WorkingMemory()
        self.tensors: dict[str, DeviceArray]
        if first:
            specs = (detector.pixels, *detector.outputs)
            self.tensors = {
                spec.name: first.tensors[spec.name].with_smaller_slots(spec.shape) for spec in specs
            }
        else:
            self.tensors = {PIXELS: stream.zeros((sizes[-1], *detector.pixels.shape), detector.pixels.dtype)}
        self.network = CudaNetwork(stream, detector, engines, sizes, self.tensors, self.memory)
        self._check_outputs()
        self.letterbox = Letterbox(stream, detector.recipe, self.tensors[PIXELS])
        self.select = FinalSelect(
            stream, self.tensors[CANDIDATES], detector.nms, detector.oriented_column, detector.class_count
        )
        self.masks = self.open_masks()

    def open_masks(self) -> MaskEncoder | None:
        kind, recipe = self._detector.masks, self._detector.recipe
        return MaskEncoder(self._stream, kind, recipe, self.tensors) if kind else None

    def _check_outputs(self) -> None:
        """Checks the network's outputs against the manifest, since the kernels trust its shapes."""
        for spec in self._detector.outputs:
            array = self.tensors.get(spec.name)
            if array is None or (array.dtype.name, array.shape[1:]) != (spec.dtype, spec.shape):
                raise BoxwrightError(f"the network does not give the {spec} of its manifest: build it again")


def open_cuda_lanes(
    manifest: Manifest, folder: Path, gpu_index: int, in_a_hurry: bool = False
) -> Iterator["CudaWorkspace"]:
    """Opens the lanes one by one. Those that take only large batches come first, as they open sooner."""
    compiler = ThreadPoolExecutor(1)
    for kernel in ("letterbox", "select", "jpeg"):  # while the engines load
        compiler.submit(compile_source, kernel, find_gpus()[gpu_index].capability)
    compiler.shutdown(wait=False)
    engines, (lanes, batch) = load_within_memory(manifest, folder, gpu_index, in_a_hurry)
    for rank in reversed(range(lanes)):
        sizes = sizing.batch_sizes(batch, 1 if rank < sizing.LIGHT_LANES else batch // 2)
        # Requests would wait for a lone lane's refit.
        yield CudaWorkspace(manifest, engines, CudaStream(gpu_index), sizes, in_a_hurry and lanes > 1)


class CudaWorkspace(Workspace):
    def __init__(
        self,
        manifest: Manifest,
        engines: ModelEngines,
        stream: CudaStream,
        sizes: Sequence[int],
        in_a_hurry: bool = False,
    ) -> None:
        """In a hurry, the further shapes pad every batch to the largest size until `refit`."""
        super().__init__(manifest, sizes[-1])
        self.stream = stream
        self.takes_light_batches = sizes[0] == 1
        self._clock = StageClock(stream, self.usage)
        self._images_worth_a_sleep = _IMAGES_WORTH_A_SLEEP if sizing.has_core_to_spare() else 1
        self._engines, self._sizes = engines, sizes
        self._engines_in_use: Engines = {}
        self._shapes: list[CudaShape] = []
        self._stages_only_queue = True
        self._answers, self._columns = GrowingBuffers(), ColumnCopier(stream)
        has_turns = any(detector.oriented_column for detector in self.model.detectors)
        self._cutter = UprightCutter(stream) if has_turns and self.model.stages else None
        self._lacks_sizes = in_a_hurry and len(self.shapes) > 1
        self._open_networks()
        self._suppressor = Suppressor(stream, bool(self.detector.oriented_column))
        self._images_selected = self._most_pixels = self._most_pixels_lately = 0
        self._decoder = self._open_decoder()

    @property
    def in_shape(self) -> CudaShape:
        return self._shapes[self.shape]

    def batch_size_for(self, waiting: int) -> int:
        images = min(waiting, self.slots)
        return sizing.without_costly_padding(images, self._sizes) if self._engines.is_large else images

    def preprocess(
        self, pictures: Sequence[Picture], provisional: bool = False
    ) -> list[Placement | RefusalError]:
        outcomes: list[Placement | RefusalError] = []
        budget = self.serving.limits.decode_budget_bytes
        for run in within_budget(pictures, budget, _ENOUGH_DECODED_BYTES, self._decoder.engines):
            if run.start:
                self._finish(len(pictures))  # the last run's pictures are about to be overwritten
            decoded = self.decode(pictures[run], provisional and run == slice(0, len(pictures)))
            self._clock.begin("letterbox")
            regions = [None if isinstance(each, RefusalError) else whole(each) for each in decoded]
            outcomes += [
                each if isinstance(each, RefusalError) else placement
                for each, placement in zip(
                    decoded, self.in_shape.letterbox.run(regions, run.start), strict=True
                )
            ]
        return outcomes

    def start_preprocessing(self, pictures: Sequence[Picture]) -> list[Placement | RefusalError]:
        return self.preprocess(pictures, provisional=True)

    def damaged(self) -> list[int]:
        return self._decoder.damaged()

    def decode(
        self, pictures: Sequence[Picture], provisional: bool = False
    ) -> list[DevicePicture | DeviceFrame | RefusalError]:
        self.stream.activate()
        self._most_pixels_lately = max(self._most_pixels_lately, *[each.pixel_count for each in pictures])
        self._clock.begin("decode")
        return self._decoder.decode(pictures, self.usage, provisional)

    def resample(self, regions: Sequence[Region]) -> list[Placement]:
        self._clock.begin(self._timed_as or "letterbox")
        return self.in_shape.letterbox.run(regions)

    def infer(self, placements: Sequence[Placement], parameters: Sequence[Parameters]) -> None:
        self._clock.begin(self._timed_as or "network")
        self.in_shape.network.run(placements, parameters)

    def select(self, parameters: Sequence[Parameters]) -> None:
        self._clock.begin(self._timed_as or "select")
        self.in_shape.select.run(parameters)
        self._clock.begin("")
        self._images_selected = len(parameters)

    def kept(self) -> list[Kept]:
        images = self._images_selected
        self._finish(images)
        shape = self.in_shape
        flags = [selector.met_non_finite(images) for selector in (shape.select, *shape.network.selectors)]
        self.usage.count("non_finite_images", sum(map(any, zip(*flags, strict=True))))
        return shape.select.results(images)

    def ran_out_of_rows(self, parameters: Sequence[Parameters]) -> list[bool]:
        return self.in_shape.select.ran_out_of_rows(len(parameters))

    def masks(self, kept: Sequence[Kept], placements: Sequence[Placement]) -> list[list[bytes]]:
        assert self.in_shape.masks is not None
        self._clock.begin("masks")
        encoded = self.in_shape.masks.encode(kept, placements)
        self._finish(1)
        return encoded

    def queue_masks(
        self, placements: Sequence[Placement], wanted: Sequence[bool]
    ) -> Callable[[Sequence[Kept]], list[list[bytes]]]:
        assert self.in_shape.masks is not None
        self._clock.begin("masks")
        self.in_shape.masks.queue(self.in_shape.select.kept_rows, placements, wanted)
        self._clock.begin("")
        return partial(self.in_shape.masks.collect, placements=placements)

    def suppress(self, candidates: NDArray[np.float32], parameters: Parameters) -> NDArray[np.intp]:
        return self._suppressor.rows_to_keep(candidates, parameters)

    def queue_answers(self, regions: Sequence[Region], columns: range) -> Callable[[], NDArray[np.float32]]:
        stage = self.in_shape
        candidates = stage.tensors[CANDIDATES]
        slots, each_bytes = candidates.shape[0], 4 * candidates.shape[1] * len(columns)
        values = self._answers.pinned("answers", len(regions) * each_bytes)
        self._clock.begin(self._timed_as)
        for start in range(0, len(regions), slots):
            some = regions[start : start + slots]
            if self._cutter and any(region.turn for region in some):
                for slot, region in enumerate(some):
                    stage.letterbox.run([self._cutter.cut(region) if region.turn else region], slot)
            else:
                stage.letterbox.run(some)
            stage.network.replay(len(some))
            self._columns.copy(candidates, len(some), columns, Address(values.pointer + start * each_bytes))
        self._clock.begin("")
        return partial(self._when_done, np.ndarray((len(regions), each_bytes // 4), np.float32, values.array))

    def write(self, name: str, values: Sequence[NDArray[Any]]) -> None:
        self.stream.activate()
        for slot, value in enumerate(values):
            self.stream.upload(self.in_shape.tensors[name].slot(slot), value)

    def read(self, name: str, images: int) -> Sequence[NDArray[Any]]:
        self._finish(images)
        return list(self.stream.download(self.in_shape.tensors[name], images))

    def only_queues(self, pictures: Sequence[Picture]) -> bool:
        one_run = min(_ENOUGH_DECODED_BYTES, self.serving.limits.decode_budget_bytes)
        is_one_run = 3 * sum([picture.pixel_count for picture in pictures]) <= one_run
        networks_only_queue = self.in_shape.network.only_queues and self._stages_only_queue
        return is_one_run and networks_only_queue and self._decoder.only_queues(pictures)

    def is_idle(self) -> bool:
        return self.stream.is_idle()

    def take_usage(self, total: Usage) -> Usage:
        self._clock.add_up()
        return super().take_usage(total)

    @contextmanager
    def pinned(self, memory: memoryview) -> Iterator[None]:
        self.stream.activate()
        address = np.frombuffer(memory, np.uint8).ctypes.data
        (refused,) = cu.cuMemHostRegister(address, memory.nbytes, 0)  # then copies are only slower
        try:
            yield
        finally:
            if not refused:
                self.stream.activate()
                cu.cuMemHostUnregister(address)

    def prepare_refit(self) -> bool:
        return self._lacks_sizes or self._engines.replace_stopgaps()

    def refit(self) -> None:
        self.stream.activate()
        self._lacks_sizes = False
        self._open_networks()

    def release_spare_memory(self) -> None:
        lately, self._most_pixels_lately = self._most_pixels_lately, 0
        self._most_pixels = max(self._most_pixels, lately)
        if self._most_pixels > 2 * max(lately, _USUAL_PIXELS):
            self.close()  # nvJPEG's buffers never shrink
            self._most_pixels = 0
            self._decoder = self._open_decoder()
            for shape in self._shapes:
                shape.masks = shape.open_masks()

    def is_usable(self) -> bool:
        return self.stream.is_usable()

    def close(self) -> None:
        self.stream.activate()
        self._decoder.close()

    def _open_networks(self) -> None:
        """Opens what is not yet open with the model's present engines. If that fails, nothing changes."""
        stream, engines, sizes = self.stream, self._engines.by_step, self._sizes
        if engines is self._engines_in_use:
            first, stages = self._shapes[0], self._shapes[len(self.shapes) :]
        else:
            first = CudaShape(stream, self.shapes[0], engines, sizes)
            # Any lane's batch may hold few objects, so a stage has every size.
            stages = [
                CudaShape(stream, stage.model, engines, sizing.stage_batch_sizes(stage, self.slots))
                for stage in self.model.stages
            ]
        further_sizes = sizes[-1:] if self._lacks_sizes else sorted({min(_FEW_IMAGES, self.slots), *sizes})
        further = [CudaShape(stream, detector, engines, further_sizes, first) for detector in self.shapes[1:]]
        self._shapes, self._engines_in_use = [first, *further, *stages], engines
        self._stages_only_queue = all(stage.network.only_queues for stage in stages)

    def _open_decoder(self) -> PictureDecoder:
        # A call to the JPEG engines can hold up the thread that takes every lane from stage to stage.
        budget = self.serving.limits.decode_budget_bytes
        return PictureDecoder(self.stream, budget, self.slots, kernels_first=bool(self.model.stages))

    def _when_done(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        self._finish(len(rows))
        return rows

    def _finish(self, images: int) -> None:
        self._clock.wait(sleep=images >= self._images_worth_a_sleep and not self.stream.is_idle())
