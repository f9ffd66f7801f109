"""The models that the comparison needs, built by the `boxwright` command, with their caches filled."""

import multiprocessing
import shutil
import subprocess
import traceback
from collections.abc import Callable, Collection
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnx

from boxwright.manifest import Tensors, read_manifest
from boxwright_client.errors import BoxwrightError
from boxwright_tools.repository import current_folder
from comparison.names import STOCK_INPUT
from comparison.study import Study

SIDE = 640
# Copying 7.7 MB of FP32 an image sets these rivals' pace, so a larger batch would only hold up their clients.
STOCK_BATCH = 4
_OPTIONS = {
    "ensemble": [],
    "fused": ["--layout", "fused"],
    "batch-32": ["--max-batch", "32"],
    "jetson": ["--target", "jetson"],
}

Result = TypeVar("Result")


def build_all(study: Study, names: Collection[str]) -> None:
    """Each model gets a repository of the same name in the scratch folder."""
    with ThreadPoolExecutor(len(names) or 1) as pool:
        builds = {name: pool.submit(_build, study, name) for name in names}
    for name, build in builds.items():
        if error := build.exception():
            # The parts that need it will fail, and the others can still run.
            shutil.rmtree(study.scratch / name, ignore_errors=True)
            traceback.print_exception(error)
        study.say(f"{'could not build' if error else 'built'} {name}")


def folder_of(study: Study, name: str) -> Path:
    return current_folder(study.scratch / name, name)


def at_one_size(source: Path) -> onnx.ModelProto:
    """The rivals' graph, with height and width fixed as ours are: runtimes are slower when those may vary."""
    model = onnx.load(source)
    for side in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        side.dim_value = SIDE
    return model


def in_own_process(function: Callable[..., Result], *arguments: object) -> Result:
    """Keeps CUDA out of this process, whose context would share the GPU with every later measurement."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _build(study: Study, name: str) -> None:
    """`name` is "stock", or one of `_OPTIONS`, alone or after "cpu-" or "other-"."""
    device = "cpu" if name.startswith("cpu-") else study.device
    if name == "stock":
        source = study.scratch / "stock.onnx"
        onnx.save(at_one_size(study.source), source)
        options = ["--tensors", "--max-batch", str(STOCK_BATCH)]
        options += ["--precision", "fp16"] if study.on_gpu else []
    else:
        source = study.source
        options = ["--size", f"{SIDE}x{SIDE}", *_OPTIONS[name.removeprefix("cpu-").removeprefix("other-")]]
    _run(study, name, "build", str(source), "--device", device, *options, "--name", name)
    if device == "gpu" and name == "stock":
        in_own_process(_compile_stock_kernels, folder_of(study, name))
    elif device == "gpu":
        _run(study, name, "engine")


def _run(study: Study, name: str, *words: str) -> None:
    command = [
        str(study.python_for(name)),
        "-m",
        "boxwright_tools",
        *words,
        "--repo",
        str(study.scratch / name),
    ]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    if ended.returncode:
        raise BoxwrightError(f"cannot build {name}: {ended.stderr.strip()}")


def _compile_stock_kernels(folder: Path) -> None:
    """A tensors model would compile each batch size's on meeting it, and so while it is measured."""
    from boxwright.cuda.engines import plan_for
    from boxwright.cuda.engines.execution import Engine
    from boxwright.cuda.engines.network import EngineStep
    from boxwright.cuda.stream import Stream

    manifest, stream = read_manifest(folder), Stream()
    assert isinstance(manifest.model, Tensors)
    engine = Engine(plan_for(manifest, folder, manifest.model.network, stream.gpu), manifest.builder)
    tensors = {STOCK_INPUT: stream.zeros((STOCK_BATCH, 3, SIDE, SIDE), np.float32)}
    EngineStep(stream, engine, True, range(1, STOCK_BATCH + 1), tensors)
