"""The runner's process, as `watchdog` starts it."""

import gc
import os
import resource
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

import psutil

from boxwright.heap import Heap
from boxwright.manifest import read_manifest
from boxwright.progress import say
from boxwright.runner.event_loop import EventLoop
from boxwright_client.errors import BoxwrightError

_CUDA_QUEUES = {
    # nvJPEG has two streams for each JPEG engine. With CUDA's usual 8 queues, they share one with the
    # network, and each then waits for the other.
    "CUDA_DEVICE_MAX_CONNECTIONS": "32",
    # Copy queues would follow that number, and make a context four times as slow to open.
    "CUDA_DEVICE_MAX_COPY_CONNECTIONS": "4",
}
# Lets requests under way finish, as when SIGTERM has gone to all of Triton's processes.
_TERMINATION_DELAY_S = 2


def main() -> None:
    model, folder, device, server_pid, listener = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches Triton too, which ends its fronts in turn
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_TERMINATION_DELAY_S))
    for variable, count in _CUDA_QUEUES.items():
        os.environ.setdefault(variable, count)
    # Each of the fronts' threads has a connection, which takes three files.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    triton = psutil.Process(int(server_pid))
    loop = EventLoop(socket.socket(fileno=int(listener)))
    threading.Thread(target=_load, args=(loop, model, Path(folder), int(device)), daemon=True).start()
    try:
        loop.run(lambda: _is_alive(triton))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # the lanes may be anywhere, and nothing of theirs needs saving


def _load(loop: EventLoop, model: str, folder: Path, device: int) -> None:
    try:
        # Here, so that fronts get answers during these slow imports.
        from boxwright.cpu.text_encoder import open_text_encoder
        from boxwright.devices import open_lanes
        from boxwright.runner.scheduler import Scheduler
        from boxwright.runner.video.streams import VideoStreams

        manifest = read_manifest(folder)
        workspaces = open_lanes(manifest, folder, device, in_a_hurry=True)
        first = next(workspaces)
        encoder = open_text_encoder(manifest.detector, folder)
        loop.scheduler = scheduler = Scheduler(model, first, loop.wake, encoder)
        loop.video = VideoStreams(manifest, device, scheduler)
        loop.phase = "serving"
        for workspace in workspaces:
            scheduler.add_lane(workspace)
        scheduler.heap = Heap()  # growth counts from the loaded model
        gc.freeze()  # spares each full collection the walk over everything that start-up made
        loop.phase = "loaded"
    except Exception as error:
        if not isinstance(error, BoxwrightError):
            traceback.print_exc()
        loop.problem, loop.phase = str(error) or repr(error), "failed"
        time.sleep(_TERMINATION_DELAY_S)  # for the fronts to learn why
        os._exit(1)
    try:
        while first.prepare_refit():
            scheduler.refit_lanes()
    except BoxwrightError as error:
        say(f"{model} goes on with slower kernels, since {error}")
    else:
        if manifest.serving.device == "gpu":
            say(f"{model} has all its kernels")


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


if __name__ == "__main__":
    main()
