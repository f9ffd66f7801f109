"""A batch on the CPU: OpenCV, ONNX Runtime and NumPy."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxwright.cpu.letterbox import cut_upright, letterbox
from boxwright.cpu.masks import encode_masks
from boxwright.cpu.network import CpuNetwork
from boxwright.cpu.select import has_non_finite, select
from boxwright.geometry import Placement, place
from boxwright.manifest import CANDIDATE_COLUMNS, CANDIDATES, PIXELS, Manifest, Select
from boxwright.pictures import Picture, decode_or_refuse
from boxwright.refusal import RefusalError
from boxwright.selection import for_step
from boxwright.sizing import cpu_lanes
from boxwright.workspace import Kept, Region, Workspace
from boxwright_client.contract import Parameters
from boxwright_client.pixel_values import Pixels

_BLANK = np.zeros((1, 1, 3), np.uint8)


def open_cpu_lanes(manifest: Manifest, folder: Path) -> Iterator["CpuWorkspace"]:
    model, choice = manifest.detector, cpu_lanes(manifest.serving)
    detectors = (*model.in_each_shape(), *(stage.model for stage in model.stages))
    networks = [CpuNetwork(detector, folder) for detector in detectors]
    return (CpuWorkspace(manifest, networks, choice.batch) for _ in range(choice.lanes))


class CpuWorkspace(Workspace):
    def __init__(self, manifest: Manifest, networks: Sequence[CpuNetwork], slots: int) -> None:
        """`networks` has one for each shape, and then for each stage."""
        super().__init__(manifest, slots)
        self._networks = networks
        self._slots: dict[str, list[NDArray[Any]]] = {}
        self._kept: list[Kept] = []
        self._non_finite: set[int] = set()  # slots

    def preprocess(self, pictures: Sequence[Picture]) -> list[Placement | RefusalError]:
        recipe = self.detector.recipe
        outcomes: list[Placement | RefusalError] = []
        self._slots[PIXELS] = canvases = []
        for picture in pictures:
            (rgb,) = self.decode([picture])
            outcomes.append(rgb if isinstance(rgb, RefusalError) else place(recipe, *rgb.shape[:2]))
            with self._timed("letterbox"):
                canvases.append(letterbox(_BLANK if isinstance(rgb, RefusalError) else rgb, recipe))
            del rgb  # so that only one decoded picture is held at a time
        return outcomes

    def decode(self, pictures: Sequence[Picture], provisional: bool = False) -> list[Pixels | RefusalError]:
        with self._timed("decode"):
            return list(map(decode_or_refuse, pictures))

    def resample(self, regions: Sequence[Region]) -> list[Placement]:
        recipe = self.detector.recipe
        with self._timed("letterbox"):
            self._slots[PIXELS] = [letterbox(_cut(region), recipe) for region in regions]
        return [place(recipe, region.height, region.width) for region in regions]

    def infer(self, placements: Sequence[Placement], parameters: Sequence[Parameters]) -> None:
        self._slots.update({spec.name: [] for spec in self.detector.outputs})
        network = self._networks[self.shape]
        selects = [step for step in self.detector.network if isinstance(step, Select)]
        with self._timed("network"):
            for slot, (placement, wanted) in enumerate(zip(placements, parameters, strict=True)):
                tensors = network.run_one(self._slots[PIXELS][slot], placement.window, wanted)
                if any(has_non_finite(tensors[s.candidates][0], for_step(s, wanted)) for s in selects):
                    self._non_finite.add(slot)
                for spec in self.detector.outputs:
                    self._slots[spec.name].append(tensors[spec.name][0])

    def select(self, parameters: Sequence[Parameters]) -> None:
        self._kept = kept = []
        with self._timed("select"):
            for slot, (candidates, wanted) in enumerate(
                zip(self._slots[CANDIDATES], parameters, strict=True)
            ):
                rows = select(candidates, wanted, self.detector.nms, self.detector.oriented_column)
                kept.append(np.insert(candidates[rows], CANDIDATE_COLUMNS, rows, axis=1))
                if has_non_finite(candidates, wanted):
                    self._non_finite.add(slot)
        self.usage.count("non_finite_images", len(self._non_finite))
        self._non_finite.clear()

    def kept(self) -> list[Kept]:
        return self._kept

    def masks(self, kept: Sequence[Kept], placements: Sequence[Placement]) -> list[list[bytes]]:
        kind, recipe = self.detector.masks, self.detector.recipe
        assert kind is not None
        names = [spec.name for spec in self.detector.outputs if spec.name != CANDIDATES]
        with self._timed("masks"):
            return [
                encode_masks(kind, recipe, {name: self._slots[name][slot] for name in names}, rows, placement)
                for slot, (rows, placement) in enumerate(zip(kept, placements, strict=True))
            ]

    def suppress(self, candidates: NDArray[np.float32], parameters: Parameters) -> NDArray[np.intp]:
        with self._timed("select"):
            return select(
                candidates, parameters, True, CANDIDATE_COLUMNS if self.detector.oriented_column else 0
            )

    def queue_answers(self, regions: Sequence[Region], columns: range) -> Callable[[], NDArray[np.float32]]:
        network, recipe = self._networks[self.shape], self.detector.recipe
        window, candidates = (0, 0, recipe.width, recipe.height), []
        with self._timed("network"):
            for region in regions:
                pixels = cut_upright(_cut(region), region.turn) if region.turn else _cut(region)
                candidates.append(
                    network.run_one(letterbox(pixels, recipe), window, Parameters())[CANDIDATES]
                )
        return lambda: np.concatenate(candidates)[..., columns].reshape(len(regions), -1)

    def write(self, name: str, values: Sequence[NDArray[Any]]) -> None:
        self._slots[name] = list(values)

    def read(self, name: str, images: int) -> Sequence[NDArray[Any]]:
        return self._slots[name][:images]

    def release_spare_memory(self) -> None:
        self._slots.clear()

    def is_usable(self) -> bool:
        return True

    def close(self) -> None:
        self._slots.clear()

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.usage.spend(self._timed_as or stage, time.perf_counter() - start)


def _cut(region: Region) -> Pixels:
    rgb, (left, top, width, height) = region.picture, region.area
    assert isinstance(rgb, np.ndarray)
    return rgb[top : top + height, left : left + width]
