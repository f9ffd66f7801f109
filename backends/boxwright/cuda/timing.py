"""How fast the bare network and the bare decoder run, with nothing served."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from boxwright.cuda.decoding.decoder import Decoder
from boxwright.cuda.stream import Stream
from boxwright.cuda.workspace import CudaWorkspace
from boxwright.manifest import Limits, read_manifest
from boxwright.pictures import admit

_WARM_UP_RUNS = 5


def time_network(folder: Path, batch: int, seconds: float = 0.5) -> float:
    """Seconds for one batch of the detector in `folder`."""
    return time_network_batches(folder, [batch], seconds)[0]


def time_network_batches(folder: Path, batches: Sequence[int], seconds: float = 0.5) -> list[float]:
    """The same for several batch sizes, loading the network once."""
    with closing(CudaWorkspace(read_manifest(folder), folder, "engine", 0)) as workspace:
        return [
            _seconds_per_run(workspace.stream, partial(workspace.network.replay, batch), seconds)
            for batch in batches
        ]


def time_decoder(jpegs: Sequence[bytes], batch: int, seconds: float = 1.0) -> float:
    """Images a second, in one process."""
    stream, limits = Stream(), Limits()
    pictures = cycle([admit(jpeg, limits) for jpeg in jpegs])
    # It keeps all its memory: a batch past a server's budget would otherwise be timed allocating.
    with closing(Decoder(stream, stream.gpu.memory_bytes, batch)) as decoder:
        return batch / _seconds_per_run(
            stream, lambda: decoder.decode(list(islice(pictures, batch))), seconds
        )


def _seconds_per_run(stream: Stream, enqueue: Callable[[], object], seconds: float) -> float:
    for _ in range(_WARM_UP_RUNS):
        enqueue()
        stream.synchronize()
    runs, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        enqueue()
        stream.synchronize()
        runs += 1
    return elapsed / runs
