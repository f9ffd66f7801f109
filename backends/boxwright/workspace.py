"""What a device does to one batch. The CPU and CUDA paths each implement it."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from boxwright.geometry import Placement
from boxwright.manifest import Manifest, Stage
from boxwright.pictures import Picture
from boxwright.refusal import RefusalError
from boxwright_client.contract import Thresholds

# FP32 [K,7], best first: a row of CANDIDATES, then its row number.
Kept = NDArray[np.float32]


class ForeignTensor(Protocol):
    """One of Triton's tensors, in host memory."""

    def as_numpy(self) -> NDArray[Any]: ...


class Workspace(ABC):
    """Holds a batch's tensors by name, one slot an image, until the next batch. Not thread-safe."""

    def __init__(self, manifest: Manifest) -> None:
        self.detector = manifest.detector
        self.serving = manifest.serving
        # Running totals, for metrics.
        self._stage_seconds: dict[str, float] = defaultdict(float)
        self.decoder_fallbacks = 0

    @property
    def stage_seconds(self) -> dict[str, float]:
        return self._stage_seconds

    @abstractmethod
    def preprocess(self, pictures: Sequence[Picture]) -> list[Placement | RefusalError]:
        """Decode and letterbox into PIXELS. A picture that fails keeps its slot, with any content."""

    def turn(self, images: int) -> AbstractContextManager[None]:
        """Goes around `infer` and `select`, to keep the model's other workers off the device meanwhile."""
        return nullcontext()

    def pinned(self, memory: memoryview) -> AbstractContextManager[None]:
        """While this lasts, the device reads pictures from `memory` faster. Any thread may call it."""
        return nullcontext()

    @abstractmethod
    def infer(self, placements: Sequence[Placement], thresholds: Sequence[Thresholds]) -> None:
        """Run the network from PIXELS to CANDIDATES and any mask tensors."""

    @abstractmethod
    def select(self, thresholds: Sequence[Thresholds]) -> list[Kept]:
        """Threshold and suppress CANDIDATES. The arrays are valid until the next batch."""

    @abstractmethod
    def masks(self, kept: Sequence[Kept], placements: Sequence[Placement]) -> list[list[bytes]]:
        """COCO RLE counts at source size, one for each kept row."""

    @abstractmethod
    def load(self, name: str, parts: Sequence[ForeignTensor]) -> None:
        """Fill a tensor's slots, in order, from parts that each have a batch axis."""

    @abstractmethod
    def export(self, names: Sequence[str], spans: Sequence[slice]) -> list[dict[str, object]]:
        """Finish the batch, and give each span of slots as the next step's `load` takes it."""

    def take_totals(self) -> tuple[dict[str, float], int]:
        """Each stage's seconds, and the decoder's fallbacks, since they were last taken."""
        totals = dict(self.stage_seconds), self.decoder_fallbacks
        self.stage_seconds.clear()
        self.decoder_fallbacks = 0
        return totals

    @abstractmethod
    def is_usable(self) -> bool:
        """After an error: whether the next batch can succeed in this process."""

    @abstractmethod
    def close(self) -> None: ...


def open_workspace(manifest: Manifest, folder: Path, stage: Stage = "fused", gpu_index: int = 0) -> Workspace:
    """Only what `stage` needs is loaded."""
    if manifest.serving.device == "gpu":
        from boxwright.cuda.workspace import CudaWorkspace

        return CudaWorkspace(manifest, folder, stage, gpu_index)
    from boxwright.cpu.workspace import CpuWorkspace

    return CpuWorkspace(manifest, folder, stage)


def open_lanes(manifest: Manifest, folder: Path, gpu_index: int = 0) -> Sequence[Workspace]:
    """The hub's workspaces, each for one thread at a time."""
    if manifest.serving.device == "gpu":
        from boxwright.cuda.lanes import Lane, networks_of_lanes

        return [Lane(manifest, folder, shared) for shared in networks_of_lanes(manifest, folder, gpu_index)]
    return [open_workspace(manifest, folder) for _ in range(manifest.serving.lanes)]
