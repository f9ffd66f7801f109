"""Finds at build time what would otherwise stop TensorRT at serving time."""

from boxwright.cuda import engines
from boxwright.cuda.engines import tensorrt_api
from boxwright.cuda.engines.shapes import shape_ranges
from boxwright.cuda.probe import find_gpus
from boxwright.manifest import BuilderOptions, Detector, Graph, Manifest, Precision
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.graphs.surgery import declared_shape
from boxwright_tools.console import log
from boxwright_tools.repository.prepared_model import Prepared

_FIRST_FP8_CAPABILITY = (8, 9)


def check_request(manifest: Manifest, asked: BuilderOptions, precision: Precision | None) -> None:
    """Refuse options that could only be ignored."""
    serving = manifest.serving
    if serving.device == "cpu" and asked != BuilderOptions():
        raise BoxwrightError("the TensorRT builder options have no effect on the CPU: add --device gpu")
    if (asked.usual_batch or 1) > serving.max_batch:
        raise BoxwrightError(
            f"--usual-batch {asked.usual_batch} is more than --max-batch {serving.max_batch}"
        )
    if asked.dla_core is not None and (precision not in (None, "fp16") or serving.max_batch > 1):
        raise BoxwrightError(
            "DLA takes only FP16 and fixed shapes: use --dla-core with fp16 and --max-batch 1"
        )
    if asked.shapes and isinstance(manifest.model, Detector):
        raise BoxwrightError("--shape is for --tensors; a detector has --size, --max-batch and --usual-batch")
    if precision == "fp8" and serving.target == "jetson":
        # JetPack 6's TensorRT 10.3 cannot build INT8 for a head that needs no NMS.
        advice = "fp16" if isinstance(manifest.model, Detector) and not manifest.model.nms else "int8"
        raise BoxwrightError(
            f"fp8 needs compute capability 8.9 or later, and Jetson Orin has 8.7: use {advice}"
        )
    if precision == "fp8" and _builds_here(manifest):
        gpu = find_gpus()[0]
        if gpu.capability < _FIRST_FP8_CAPABILITY:
            raise BoxwrightError(
                f"fp8 needs compute capability 8.9 or later, which {gpu.name} lacks: use int8"
            )


def check_ready(prepared: Prepared) -> None:
    manifest = prepared.manifest
    if manifest.serving.device != "gpu":
        return
    steps = [step for step in manifest.steps if isinstance(step, Graph)]
    for step in steps:
        inputs = {value.name: declared_shape(value) for value in prepared.graphs[step.file].graph.input}
        shape_ranges(inputs, engines.batch_limit(manifest, step), manifest.builder)
    if manifest.serving.target == "jetson" or not _starts():
        return
    engines.check_options(manifest.builder)
    for step in steps:
        graph = prepared.graphs[step.file].SerializeToString()
        if problems := engines.unsupported(graph, manifest.builder.plugin_libraries):
            raise engines.refusal(problems)


def _starts() -> bool:
    """Whether TensorRT can start on this machine. Only TensorRT-RTX starts without a GPU."""
    try:
        return tensorrt_api.is_rtx() or bool(find_gpus())
    except BoxwrightError as error:
        log.print(f"the graph was not tried with TensorRT: {error}")
        return False


def _builds_here(manifest: Manifest) -> bool:
    if manifest.serving.device != "gpu" or manifest.serving.target == "jetson":
        return False
    try:
        return bool(find_gpus())
    except BoxwrightError:
        return False
