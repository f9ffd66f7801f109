"""Starts a process that puts engines in the cache.

There, a build cannot hold Python's lock, spoil a CUDA graph's capture, or leave its memory in a runner.
"""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from boxwright.manifest import Graph, Manifest

# As `python -m`, but nothing is imported from the current folder, which relative paths still need.
_PROGRAM = (
    "import sys; sys.path[:] = filter(None, sys.path); from boxwright.cuda.engine_builder import main; main()"
)


class EngineOrder(msgspec.Struct):
    manifest: Manifest
    folder: str
    steps: list[Graph]
    gpu_index: int
    general: bool = False
    can_wait: bool = False  # the model is being served meanwhile, which comes first


@contextmanager
def running(order: EngineOrder) -> Iterator[None]:
    """Waits for the process on leaving. It says why if it fails, and ends as soon as this one does."""
    with subprocess.Popen([sys.executable, "-c", _PROGRAM], stdin=subprocess.PIPE, bufsize=0) as process:
        assert process.stdin
        with suppress(BrokenPipeError):
            process.stdin.write(msgspec.json.encode(order) + b"\n")
        yield
        process.wait()
