"""The process that `engines.builder_process` starts. It builds, checks and compiles engines."""

import os
import sys
import threading
from pathlib import Path

import msgspec

from boxwright.cuda.engines import plan_for
from boxwright.cuda.engines.builder_process import EngineOrder
from boxwright.cuda.engines.execution import Engine
from boxwright.cuda.engines.network import EngineStep, WorkingMemory
from boxwright.cuda.engines.plans import step_batch_sizes
from boxwright.cuda.stream import CudaStream
from boxwright.progress import say
from boxwright_client.errors import BoxwrightError

_NICENESS = 10


def main() -> None:
    order = msgspec.json.decode(sys.stdin.buffer.readline(), type=EngineOrder)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if order.can_wait:
        os.nice(_NICENESS)
    try:
        fulfil(order)
    except BoxwrightError as error:
        say(str(error))
        os._exit(1)
    os._exit(0)  # all is saved, and a runner may be waiting


def fulfil(order: EngineOrder) -> None:
    manifest, stream = order.manifest, CudaStream(order.gpu_index)
    for step in order.steps:
        cached = plan_for(manifest, Path(order.folder), step, stream.gpu, order.general)
        if cached.runtime_cache and not cached.runtime_cache.exists():  # a check would have compiled them
            engine, sizes = Engine(cached, manifest.builder), step_batch_sizes(manifest, step)
            tensors = {
                name: stream.zeros((sizes[-1], *engine.shape(name)[1:]), engine.dtype(name))
                for name in engine.inputs
            }
            EngineStep(stream, engine, step.batched, sizes, tensors, WorkingMemory())


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
