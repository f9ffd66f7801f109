"""Workspaces for several threads, which decode side by side and queue their batches at a network."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from boxwright.cuda.driver import call, cu
from boxwright.cuda.engines.network import CudaNetwork
from boxwright.cuda.stream import Stream
from boxwright.cuda.workspace import CudaWorkspace
from boxwright.geometry import Placement
from boxwright.manifest import PIXELS, Manifest
from boxwright_client.contract import Thresholds

# Sleeping through a batch frees a core, but waking takes up to 0.4 ms, which a small batch would notice.
_IMAGES_WORTH_A_SLEEP = 8


class SharedNetwork:
    """Its one stream runs batches in the order that they were queued, with no gap between them."""

    def __init__(
        self, manifest: Manifest, folder: Path, gpu_index: int, first: "SharedNetwork | None" = None
    ) -> None:
        self.stream = Stream(gpu_index)
        # Each batch size takes start-up time, so a further network leaves the smaller half to the `first`.
        self._first = first or self
        self._min_batch = manifest.serving.max_batch // 2 if first else 1
        pixels = manifest.detector.pixels
        self.tensors = {PIXELS: self.stream.zeros((manifest.serving.max_batch, *pixels.shape), pixels.dtype)}
        self.network = CudaNetwork(self.stream, manifest, folder, self.tensors, self._min_batch)
        self.queueing = threading.Lock()

    def for_batch(self, images: int) -> "SharedNetwork":
        return self if images >= self._min_batch else self._first


def networks_of_lanes(manifest: Manifest, folder: Path, gpu_index: int) -> list[SharedNetwork]:
    """Each lane's network, dealt out in turn."""
    Stream(gpu_index).activate()
    # CUDA sets aside 1 kB of stack for each thread that the GPU can hold, and adds more if a kernel needs it.
    cu.cuCtxSetLimit(cu.CUlimit.CU_LIMIT_STACK_SIZE, 0)
    first = SharedNetwork(manifest, folder, gpu_index)
    further = [
        SharedNetwork(manifest, folder, gpu_index, first) for _ in range(1, manifest.serving.hub_networks)
    ]
    return list(islice(cycle([first, *further]), manifest.serving.lanes))


class Lane(CudaWorkspace):
    # The other lanes keep the JPEG engines busy, so each can do with little memory.
    _decodes_alone = False
    _enough_for_a_run = 64_000_000

    def __init__(self, manifest: Manifest, folder: Path, shared: SharedNetwork) -> None:
        self._shared = shared
        super().__init__(manifest, folder, "fused", shared.stream.gpu.index)
        flags = cu.CUevent_flags
        self._spin_until_done = call(cu.cuEventCreate, flags.CU_EVENT_DISABLE_TIMING.value)
        self._sleep_until_done = call(
            cu.cuEventCreate, flags.CU_EVENT_DISABLE_TIMING.value | flags.CU_EVENT_BLOCKING_SYNC.value
        )

    @contextmanager
    def pinned(self, memory: memoryview) -> Iterator[None]:
        self.stream.activate()
        address = np.frombuffer(memory, np.uint8).ctypes.data
        (refused,) = cu.cuMemHostRegister(address, memory.nbytes, 0)  # then copies are only slower
        try:
            yield
        finally:
            if not refused:
                cu.cuMemHostUnregister(address)

    def infer(self, placements: Sequence[Placement], thresholds: Sequence[Thresholds]) -> None:
        # The host does the waiting. A stream that waited would hold up whatever is queued behind it.
        self._finish()
        images = len(placements)
        shared = self._shared.for_batch(images)
        done = self._spin_until_done if images < _IMAGES_WORTH_A_SLEEP else self._sleep_until_done
        with shared.queueing:
            self._clock.begin("network", shared.stream)
            pixels = self.tensors[PIXELS]
            shared.stream.copy(shared.tensors[PIXELS].pointer, pixels.pointer, images * pixels.slot_bytes)
            shared.network.run(placements, thresholds)
            for spec in self.detector.outputs:
                own = self.tensors[spec.name]
                shared.stream.copy(own.pointer, shared.tensors[spec.name].pointer, images * own.slot_bytes)
            self._clock.begin("", shared.stream)
            call(cu.cuEventRecord, done, shared.stream.handle)
        call(cu.cuEventSynchronize, done)

    def _open_network(self, manifest: Manifest, folder: Path) -> None:
        self._check_outputs(self._shared.tensors)
        for spec in self.detector.outputs:
            self.tensors[spec.name] = self.stream.zeros((self.serving.max_batch, *spec.shape), spec.dtype)
