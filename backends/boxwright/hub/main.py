"""The hub's process, as `HubProcess` starts it."""

import gc
import os
import signal
import sys
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from boxwright.hub.server import Hub
from boxwright.manifest import Manifest, read_manifest
from boxwright.pipeline import Pipeline
from boxwright.workspace import Workspace, open_lanes
from boxwright_client.errors import BoxwrightError

# nvJPEG has two streams for each JPEG engine. With CUDA's usual 8 queues, they share one with the network,
# and each then waits for the other.
_CUDA_QUEUES = "32"
# How long a lane may wait for Python's lock. The usual 5 ms is a whole batch.
_SWITCH_INTERVAL_S = 0.0005


def main(opener: Callable[[Manifest, Path, int], Sequence[Workspace]] = open_lanes) -> None:
    name, folder, gpu_index, parent_file = sys.argv[1:]
    # Like Triton's workers, it outlasts a signal to the whole group, so that requests in flight can finish.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", _CUDA_QUEUES)
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    parent = Connection(int(parent_file))
    try:
        lanes = list(map(Pipeline, opener(read_manifest(Path(folder)), Path(folder), int(gpu_index))))
        for lane in lanes:
            lane.warm_up()
        Hub(name, lanes)
    except BoxwrightError as error:
        parent.send_bytes(str(error).encode(errors="replace"))
        sys.exit(1)
    gc.freeze()
    parent.send_bytes(b"")
    parent.poll(None)  # until the parent closes its end, or dies
    os._exit(0)


if __name__ == "__main__":
    main()
