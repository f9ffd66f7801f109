"""The models that the comparison needs, built by the `boxwright` command, with their caches filled."""

import multiprocessing
import shutil
import subprocess
import sys
import traceback
from collections.abc import Callable, Collection
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnx

from boxwright.manifest import Tensors, read_manifest
from boxwright.pipeline import open_pipeline
from boxwright_client.errors import BoxwrightError
from boxwright_tools.repository import current_folder
from comparison.names import STOCK_INPUT
from comparison.study import Study

SIDE = 640
# Copying 7.7 MB of FP32 an image sets these rivals' pace, so a larger batch would only hold up their clients.
STOCK_BATCH = 4

Result = TypeVar("Result")


def build_all(study: Study, names: Collection[str]) -> None:
    """Each model gets a repository of the same name in the scratch folder."""
    with ThreadPoolExecutor() as pool:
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
    """`name` is "stock", a layout, or a layout after "cpu_"."""
    device = "cpu" if name.startswith("cpu_") else study.device
    if name == "stock":
        source = study.scratch / "stock.onnx"
        onnx.save(at_one_size(study.source), source)
        options = ["--tensors", "--max-batch", str(STOCK_BATCH)]
        options += ["--precision", "fp16"] if study.on_gpu else []
    else:
        source = study.source
        options = ["--size", f"{SIDE}x{SIDE}", "--layout", name.removeprefix("cpu_")]
    command = [sys.executable, "-m", "boxwright_tools", "build", str(source), "--device", device, *options]
    command += ["--name", name, "--repo", str(study.scratch / name)]
    built = subprocess.run(command, capture_output=True, text=True, check=False)
    if built.returncode:
        raise BoxwrightError(f"cannot build {name}: {built.stderr.strip()}")
    if device == "gpu":
        in_own_process(_fill_caches, folder_of(study, name))


def _fill_caches(folder: Path) -> None:
    manifest = read_manifest(folder)
    if not isinstance(manifest.model, Tensors):
        with open_pipeline(folder) as pipeline:
            pipeline.detect([np.zeros((SIDE, SIDE, 3), np.uint8)])
    else:
        from boxwright.cuda.engines.network import EngineStep
        from boxwright.cuda.stream import Stream

        # A tensors model would compile each batch size's kernels on meeting it, and so while it is measured.
        stream = Stream()
        tensors = {STOCK_INPUT: stream.zeros((STOCK_BATCH, 3, SIDE, SIDE), np.float32)}
        EngineStep(stream, manifest, folder, manifest.model.network, range(1, STOCK_BATCH + 1), tensors)
