"""How fast the bare network and the bare decoder run, with nothing served."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from boxwright.cuda.decoding.decoder import PictureDecoder
from boxwright.cuda.stream import CudaStream
from boxwright.cuda.workspace import open_cuda_lanes
from boxwright.manifest import Limits, Manifest
from boxwright.pictures import admit
from boxwright.sizing import with_one_lane
from boxwright.usage import Usage

_WARM_UP_RUNS = 5


def time_network(
    manifest: Manifest, folder: Path, batches: Sequence[int], seconds: float = 0.5
) -> list[float]:
    """Seconds for a batch of each size, up to the manifest's `largest_lane_batch`."""
    with closing(next(open_cuda_lanes(with_one_lane(manifest), folder, 0))) as workspace:
        return [
            _seconds_per_run(workspace.stream, partial(workspace.in_shape.network.replay, batch), seconds)
            for batch in batches
        ]


def time_decoder(jpegs: Sequence[bytes], batch: int, seconds: float = 1.0) -> float:
    """How many images one process decodes in a second."""
    stream, limits = CudaStream(), Limits()
    pictures = cycle([admit(jpeg, limits) for jpeg in jpegs])
    # The decoder keeps all of its memory, so that the time includes no allocation.
    with closing(PictureDecoder(stream, stream.gpu.memory_bytes, batch)) as decoder:
        return batch / _seconds_per_run(
            stream, lambda: decoder.decode(list(islice(pictures, batch)), Usage()), seconds
        )


def _seconds_per_run(stream: CudaStream, enqueue: Callable[[], object], seconds: float) -> float:
    for _ in range(_WARM_UP_RUNS):
        enqueue()
        stream.synchronize()
    runs, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        enqueue()
        stream.synchronize()
        runs += 1
    return elapsed / runs
