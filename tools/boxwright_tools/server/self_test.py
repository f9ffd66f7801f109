"""Runs each of a GPU's paths against its CPU reference. Importing this needs CUDA's packages."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnx
from numpy.typing import NDArray

from boxwright import progress
from boxwright.cuda import engines
from boxwright.cuda.decoding import SWITCH_VARIABLE, nvdec_check
from boxwright.cuda.decoding.hardware_jpeg import HardwareJpeg
from boxwright.cuda.decoding.jpeg_check import check_jpeg_decoder
from boxwright.cuda.decoding.kernel_jpeg import KernelJpeg
from boxwright.cuda.engines import plan_cache
from boxwright.cuda.engines.plans import exact_batches
from boxwright.cuda.engines.verification import compare_engine
from boxwright.cuda.probe import Gpu, is_switched_on
from boxwright.cuda.stream import CudaStream
from boxwright.manifest import (
    CANDIDATES,
    Detector,
    Graph,
    Limits,
    Manifest,
    Provenance,
    Recipe,
    Serving,
    TensorSpec,
)
from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import Finding
from boxwright_tools.server.diagnostics import attempt
from boxwright_tools.server.kernel_checks import KERNEL_CHECKS

_Result = TypeVar("_Result")

_SIDE, _CELLS, _KEPT = 128, 256, 100
# A tiny detector: FP16 convolutions, then FP32 boxes, of which a TopK keeps the best.
_GRAPH = f"""
<ir_version: 8, opset_import: ["": 17]>
trial (uint8[batch,{_SIDE},{_SIDE},3] pixels) => (float[batch,{_KEPT},6] candidates) {{
    wide = Cast<to=1>(pixels)
    values = Cast<to=10>(wide)
    planes = Transpose<perm=[0,3,1,2]>(values)
    centred = Sub(planes, grey)
    coarse = Conv<strides=[4,4]>(centred, first)
    gate = Sigmoid(coarse)
    active = Mul(coarse, gate)
    coarser = Conv<strides=[2,2], pads=[1,1,1,1]>(active, second)
    features = Relu(coarser)
    maps = Conv(features, third)
    exact = Cast<to=1>(maps)
    columns = Reshape(exact, by_cell)
    shares = Sigmoid(columns)
    spread = Mul(shares, reach)
    placed = Add(spread, cells)
    scores = Gather<axis=1>(placed, score_column)
    best, places = TopK(scores, kept)
    rows = Transpose<perm=[0,2,1]>(placed)
    indices = Unsqueeze(places, last_axis)
    each_column = Expand(indices, row_shape)
    candidates = GatherElements<axis=1>(rows, each_column)
}}"""


def try_gpu(gpu: Gpu) -> Iterator[Finding]:
    try:
        stream = CudaStream(gpu.index)
    except BoxwrightError as error:
        yield Finding("error", "CUDA context", str(error))
        return
    for name, check in KERNEL_CHECKS.items():
        yield attempt(f"{name} kernel", partial(_with_own_errors, partial(check, stream)))
    yield _jpeg_engines(stream)
    yield _decoder("JPEG kernels", partial(_jpeg_kernels, stream))
    for codec in nvdec_check.ENCODERS:
        yield _decoder(f"NVDEC, {codec}", partial(nvdec_check.check_nvdec, codec, gpu.index))
    try:
        yield from _with_own_errors(partial(_small_engine, gpu))
    except BoxwrightError as error:
        yield Finding("error", "engine", str(error))


def _with_own_errors(check: Callable[[], _Result]) -> _Result:
    """Runs a check, and turns any exception into a BoxwrightError, so that the report goes on."""
    try:
        return check()
    except BoxwrightError:
        raise
    except Exception as error:
        raise BoxwrightError(f"{type(error).__name__}: {error}") from error


def _decoder(subject: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding("ok", subject, _with_own_errors(check))
    except nvdec_check.UntriedError as error:
        return Finding("note", subject, str(error))
    except BoxwrightError as error:
        return Finding("error", subject, f"{error}; `serve` leaves it out")


def _jpeg_engines(stream: CudaStream) -> Finding:
    if not is_switched_on(SWITCH_VARIABLE):
        return Finding("note", "JPEG engines", f"{SWITCH_VARIABLE} is off")
    with closing(HardwareJpeg(stream)) as hardware:
        if not hardware.is_available:
            return Finding("note", "JPEG engines", "nvJPEG finds none on this GPU")
        return _decoder("JPEG engines", partial(check_jpeg_decoder, hardware, stream))


def _jpeg_kernels(stream: CudaStream) -> str:
    with closing(KernelJpeg(stream, Limits().decode_budget_bytes)) as kernels:
        return check_jpeg_decoder(kernels, stream)


def _small_engine(gpu: Gpu) -> list[Finding]:
    """Builds a tiny engine as a model's would be, bypassing the cache, and compares it with the CPU."""
    step = Graph(file="model.onnx")
    detector = Detector(
        recipe=Recipe(height=_SIDE, width=_SIDE),
        network=(step,),
        outputs=(TensorSpec(CANDIDATES, "float32", (_KEPT, 6)),),
        labels=("thing",),
    )
    provenance = Provenance(source="self-test", sha256="", family="", boxwright_version="")
    manifest = Manifest(model=detector, serving=Serving(device="gpu"), provenance=provenance)
    with (
        tempfile.TemporaryDirectory(prefix="boxwright-") as name,
        progress.reporting("trying a small engine"),
    ):
        folder = Path(name)
        onnx.save(_small_graph(), graph_file := folder / step.file)
        limit, sizes = engines.batch_limit(manifest, step), exact_batches(manifest, step)
        built = plan_cache.CachedEngine(folder / "engine.plan", None)
        with plan_cache.turn_on(gpu):
            built.plan.write_bytes(engines.plans.build_plan(graph_file, limit, manifest.builder, gpu, sizes))
        comparisons = list(compare_engine(manifest, folder, step, built, gpu.index))
    return [Finding("ok" if each.agrees else "error", "engine", str(each)) for each in comparisons]


def _small_graph() -> onnx.ModelProto:
    random = np.random.default_rng(0)

    def weights(gain: float, *shape: int) -> NDArray[np.float16]:
        return np.asarray(random.normal(size=shape) * gain / np.sqrt(np.prod(shape[1:])), np.float16)

    ys, xs = np.divmod(np.arange(_CELLS), 16)
    zeros = np.zeros(_CELLS)
    constants = {
        "grey": np.array(128, np.float16),
        "first": weights(1 / 64, 16, 3, 4, 4),
        "second": weights(2, 32, 16, 3, 3),
        "third": weights(1, 6, 32, 1, 1),
        "by_cell": np.array([0, 6, _CELLS]),
        "reach": np.array([-16, -16, 16, 16, 1, 0], np.float32).reshape(1, 6, 1),
        "cells": np.array([[8 * xs, 8 * ys, 8 * xs + 8, 8 * ys + 8, zeros, zeros]], np.float32),
        "score_column": np.array(4),
        "kept": np.array([_KEPT]),
        "last_axis": np.array([2]),
        "row_shape": np.array([1, 1, 6]),
    }
    model = onnx.parser.parse_model(_GRAPH)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(value, name) for name, value in constants.items()
    )
    return model
