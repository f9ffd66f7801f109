"""A batch on the CPU: OpenCV, ONNX Runtime and NumPy."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxwright.cpu.letterbox import letterbox
from boxwright.cpu.masks import encode_masks
from boxwright.cpu.network import CpuNetwork
from boxwright.cpu.select import has_non_finite, select
from boxwright.geometry import Placement, place
from boxwright.manifest import CANDIDATE_COLUMNS, CANDIDATES, PIXELS, Manifest, Select
from boxwright.pictures import Picture, decode
from boxwright.refusal import RefusalError
from boxwright.selection import Selection, for_step
from boxwright.sizing import cpu_lanes
from boxwright.workspace import Kept, Workspace


def open_cpu_lanes(manifest: Manifest, folder: Path) -> Iterator["CpuWorkspace"]:
    network, choice = CpuNetwork(manifest.detector, folder), cpu_lanes(manifest.serving)
    return (CpuWorkspace(manifest, network, choice.batch) for _ in range(choice.lanes))


class CpuWorkspace(Workspace):
    def __init__(self, manifest: Manifest, network: CpuNetwork, slots: int) -> None:
        super().__init__(manifest, slots)
        self._network = network
        self._slots: dict[str, list[NDArray[Any]]] = {}
        self._kept: list[Kept] = []
        self._selects = [step for step in self.detector.network if isinstance(step, Select)]
        self._non_finite: set[int] = set()  # slots

    def preprocess(self, pictures: Sequence[Picture]) -> list[Placement | RefusalError]:
        recipe = self.detector.recipe
        outcomes: list[Placement | RefusalError] = []
        self._slots[PIXELS] = canvases = []
        for picture in pictures:
            try:
                with self._timed("decode"):
                    rgb = decode(picture)
                outcomes.append(place(recipe, rgb.shape[0], rgb.shape[1]))
            except RefusalError as refusal:
                rgb = np.zeros((1, 1, 3), np.uint8)
                outcomes.append(refusal.detached())
            with self._timed("letterbox"):
                canvases.append(letterbox(rgb, recipe))
            del rgb  # so that only one decoded picture is held at a time
        return outcomes

    def infer(self, placements: Sequence[Placement], thresholds: Sequence[Selection]) -> None:
        self._slots.update({spec.name: [] for spec in self.detector.outputs})
        with self._timed("network"):
            for slot, (placement, wanted) in enumerate(zip(placements, thresholds, strict=True)):
                tensors = self._network.run_one(self._slots[PIXELS][slot], placement.window, wanted)
                if any(has_non_finite(tensors[s.candidates][0], for_step(s, wanted)) for s in self._selects):
                    self._non_finite.add(slot)
                for spec in self.detector.outputs:
                    self._slots[spec.name].append(tensors[spec.name][0])

    def select(self, thresholds: Sequence[Selection]) -> None:
        self._kept = kept = []
        with self._timed("select"):
            for slot, (candidates, wanted) in enumerate(
                zip(self._slots[CANDIDATES], thresholds, strict=True)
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
        self.usage.spend(stage, time.perf_counter() - start)
