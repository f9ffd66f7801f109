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
from boxwright.cpu.select import select
from boxwright.geometry import Placement, place
from boxwright.manifest import CANDIDATES, PIXELS, Manifest, Stage
from boxwright.pictures import Picture, decode
from boxwright.refusal import RefusalError
from boxwright.workspace import ForeignTensor, Kept, Workspace
from boxwright_client.contract import Thresholds


class CpuWorkspace(Workspace):
    def __init__(self, manifest: Manifest, folder: Path, stage: Stage) -> None:
        super().__init__(manifest)
        self._slots: dict[str, list[NDArray[Any]]] = {}
        if stage in ("fused", "engine"):
            self._network = CpuNetwork(self.detector, folder, self.serving.instances.get(stage, 1))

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

    def infer(self, placements: Sequence[Placement], thresholds: Sequence[Thresholds]) -> None:
        self._slots.update({spec.name: [] for spec in self.detector.outputs})
        with self._timed("network"):
            for pixels, placement, wanted in zip(self._slots[PIXELS], placements, thresholds, strict=True):
                tensors = self._network.run_one(pixels, placement.window, wanted)
                for spec in self.detector.outputs:
                    self._slots[spec.name].append(tensors[spec.name][0])

    def select(self, thresholds: Sequence[Thresholds]) -> list[Kept]:
        kept = []
        with self._timed("select"):
            for candidates, wanted in zip(self._slots[CANDIDATES], thresholds, strict=True):
                rows = select(candidates, wanted, self.detector.nms)
                kept.append(np.column_stack([candidates[rows], rows.astype(np.float32)]))
        return kept

    def masks(self, kept: Sequence[Kept], placements: Sequence[Placement]) -> list[list[bytes]]:
        kind, recipe = self.detector.masks, self.detector.recipe
        assert kind is not None
        names = [spec.name for spec in self.detector.outputs if spec.name != CANDIDATES]
        with self._timed("masks"):
            return [
                encode_masks(kind, recipe, {name: self._slots[name][slot] for name in names}, rows, placement)
                for slot, (rows, placement) in enumerate(zip(kept, placements, strict=True))
            ]

    def load(self, name: str, parts: Sequence[ForeignTensor]) -> None:
        self._slots[name] = [slot for part in parts for slot in part.as_numpy()]

    def export(self, names: Sequence[str], spans: Sequence[slice]) -> list[dict[str, object]]:
        return [{name: np.stack(self._slots[name][span]) for name in names} for span in spans]

    def is_usable(self) -> bool:
        return True

    def close(self) -> None:
        self._slots.clear()

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.stage_seconds[stage] += time.perf_counter() - start
