"""From an ONNX graph to a TensorRT engine.

Networks are strongly typed: precision is whatever the graph's casts and Q/DQ pairs say. That is the only
way in TensorRT 11 and RTX, and it works in 10.
"""

import hashlib
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from boxwright.cuda import engine_cache, tensorrt_api
from boxwright.cuda.engine_cache import CachedEngine, Origin
from boxwright.cuda.probe import Gpu, find_gpus
from boxwright.manifest import BuilderOptions, Detector, Graph, Manifest, ShapeRange
from boxwright_client.errors import BoxwrightError

_DEFAULT_OPTIONS = BuilderOptions()
# Their output sizes depend on the data, or they need a plugin that TensorRT-RTX does not run.
_NOT_IN_RTX = ("NonMaxSuppression", "NonZero", "RoiAlign")
_PLUGIN_REMEDY = "export the model without it, or name a library that implements it with --plugin"
_MIB = 1 << 20


def batch_limit(manifest: Manifest, step: Graph) -> int:
    """The `max_batch` of a step's engine. As in Triton's configs, 0 means that there is no batch axis."""
    if step.batched:
        return manifest.serving.max_batch
    return 1 if isinstance(manifest.model, Detector) else 0


def ensure_engine(graph_file: Path, max_batch: int, options: BuilderOptions, gpu: Gpu) -> CachedEngine:
    """The cached engine, built first if need be. `gpu` must be the calling thread's current CUDA device."""
    graph_hash = hashlib.sha256(graph_file.read_bytes()).hexdigest()
    tensorrt_api.load_plugins(options.plugin_libraries)
    origin = Origin(tensorrt_api.version(), _describe(gpu))
    timing_file = engine_cache.cache_root() / "timing" / engine_cache.digest(origin)
    return engine_cache.find_or_build(
        engine_cache.digest(graph_hash, max_batch, options),
        origin,
        lambda: build_plan(graph_file, max_batch, options, timing_file),
    )


def build_plan(
    graph: bytes | Path,
    max_batch: int,
    options: BuilderOptions = _DEFAULT_OPTIONS,
    timing_file: Path | None = None,
) -> bytes:
    """Build an engine for batches of 1 to `max_batch`. TensorRT-RTX needs no GPU for this."""
    trt = tensorrt_api.load_tensorrt()
    check_options(options)
    builder = _new_builder()
    network, parser, problems = _parse(builder, graph)
    if problems:
        raise BoxwrightError(f"{tensorrt_api.version()} cannot take this graph: {'; '.join(problems)}")
    config = builder.create_builder_config()
    _add_profile(builder, network, config, max_batch, options)
    if options.workspace_mib:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace_mib * _MIB)
    if options.sparse_weights:
        config.set_flag(trt.BuilderFlag.SPARSE_WEIGHTS)
    if options.dla_core is not None:
        config.default_device_type = trt.DeviceType.DLA
        config.DLA_core = options.dla_core
        config.set_flag(trt.BuilderFlag.GPU_FALLBACK)
    timing_file = timing_file if options.timing_cache else None
    timings = _attach_timings(config, timing_file) if timing_file else None
    plan = builder.build_serialized_network(network, config)
    del parser  # it owns the weights, so it had to live until here
    if plan is None:
        reasons = "; ".join(tensorrt_api.build_logger().errors[:3]) or "see its log"
        raise BoxwrightError(f"{tensorrt_api.version()} could not build an engine: {reasons}")
    if timing_file and timings:
        engine_cache.write_atomically(timing_file, bytes(timings.serialize()))
    return bytes(plan)


def unsupported(graph: bytes | Path, plugin_libraries: Iterable[str] = ()) -> list[str]:
    """What in this graph the installed TensorRT cannot take, each with its remedy."""
    tensorrt_api.load_plugins(plugin_libraries)
    return _parse(_new_builder(), graph)[2]


def check_options(options: BuilderOptions) -> None:
    """Refuse an option that the installed TensorRT lacks, or would ignore."""
    tensorrt_api.load_plugins(options.plugin_libraries)
    if options.timing_cache and tensorrt_api.is_rtx():
        raise BoxwrightError(f"{tensorrt_api.version()} has no timing cache: leave out --timing-cache")
    if options.dla_core is not None:
        cores = 0 if tensorrt_api.is_rtx() else getattr(_new_builder(), "num_DLA_cores", 0)
        if not 0 <= options.dla_core < cores:
            raise BoxwrightError(
                f"--dla-core {options.dla_core}: {tensorrt_api.version()} finds {cores} DLA cores here; "
                "DLA needs TensorRT 10 on a Jetson that has one"
            )


def load_engine(plan_file: Path, options: BuilderOptions = _DEFAULT_OPTIONS) -> Any:
    """The `ICudaEngine` of a plan, on the calling thread's current CUDA device."""
    tensorrt_api.load_plugins(options.plugin_libraries)
    plan = plan_file.read_bytes()
    runtime = _runtime(options.dla_core)
    engine = runtime.deserialize_cuda_engine(plan)
    if engine is None:
        raise BoxwrightError(
            f"cannot load {plan_file.name}: {_provenance(plan_file, plan)}, and this machine has "
            f"{tensorrt_api.version()} and {_installed_gpus()}. An engine needs the TensorRT version, "
            "kind of GPU and plugins that built it: build it again here, or serve its ONNX graph"
        )
    return engine


@cache
def _runtime(dla_core: int | None) -> Any:
    """Kept for good, since a runtime has to outlive its engines."""
    try:
        runtime = tensorrt_api.load_tensorrt().Runtime(tensorrt_api.logger())
    except TypeError as error:  # what the bindings raise when TensorRT gives them nothing
        raise BoxwrightError(
            f"{tensorrt_api.version()} does not start: it has {_installed_gpus()}"
        ) from error
    if dla_core is not None:
        runtime.DLA_core = dla_core
    return runtime


def _new_builder() -> Any:
    log = tensorrt_api.build_logger()
    log.errors.clear()
    try:
        return tensorrt_api.load_tensorrt().Builder(log)
    except TypeError as error:
        raise BoxwrightError(f"{tensorrt_api.version()} does not start: {'; '.join(log.errors)}") from error


def _parse(builder: Any, graph: bytes | Path) -> tuple[Any, Any, list[str]]:
    """The network, the parser that owns its weights, and the problems found."""
    trt = tensorrt_api.load_tensorrt()
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, tensorrt_api.build_logger())
    if not parser.parse(graph if isinstance(graph, bytes) else graph.read_bytes()):
        errors = (parser.get_error(index) for index in range(parser.num_errors))
        problems = [_explain(error.node_operator(), error.desc()) for error in errors]
        return network, parser, list(dict.fromkeys(problems)) or ["it is not a valid ONNX graph"]
    # RTX parses NMS, and fails only later and obscurely.
    has_nms = any(network.get_layer(index).type == trt.LayerType.NMS for index in range(network.num_layers))
    return network, parser, [_explain("NonMaxSuppression", "")] if has_nms and tensorrt_api.is_rtx() else []


def _explain(operator: str, description: str) -> str:
    if operator in _NOT_IN_RTX and tensorrt_api.is_rtx():
        return f"it has no {operator} operator: use full TensorRT or --device cpu, or export without it"
    if "plugin" in description.lower():
        return f"it has no {operator} operator: {_PLUGIN_REMEDY}"
    return " ".join(f"{operator} {description}".split())


def _add_profile(builder: Any, network: Any, config: Any, max_batch: int, options: BuilderOptions) -> None:
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    shapes = {tensor.name: tuple(tensor.shape) for tensor in inputs}
    ranges = shape_ranges(shapes, max_batch, options)
    if varying := [name for name, shape in shapes.items() if -1 in shape]:
        profile = builder.create_optimization_profile()
        for name in varying:
            profile.set_shape(name, ranges[name].smallest, ranges[name].usual, ranges[name].largest)
        config.add_optimization_profile(profile)


def shape_ranges(
    shapes: Mapping[str, tuple[int, ...]], max_batch: int, options: BuilderOptions
) -> dict[str, ShapeRange]:
    """`shape_range` for all of a graph's inputs."""
    if unknown := options.shapes.keys() - shapes.keys():
        raise BoxwrightError(f"--shape names {min(unknown)!r}, but the graph's inputs are {', '.join(shapes)}")
    return {name: shape_range(name, shape, max_batch, options) for name, shape in shapes.items()}


def shape_range(name: str, shape: tuple[int, ...], max_batch: int, options: BuilderOptions) -> ShapeRange:
    """The shapes that an engine accepts for an input whose declared `shape` has -1 where a side varies."""
    if given := options.shapes.get(name):
        _check_range(name, shape, given)
        return given
    if -1 not in shape:
        return ShapeRange(shape, shape, shape)
    if -1 in shape[1:] or not max_batch:
        raise BoxwrightError(
            f"input {name!r} has the shape {list(shape)}, and TensorRT needs a range for each -1: build with "
            f"--shape {name}=SMALLEST:USUAL:LARGEST, each a whole shape such as 1x3x640x640"
        )
    usual = min(options.usual_batch or max_batch, max_batch)
    return ShapeRange((1, *shape[1:]), (usual, *shape[1:]), (max_batch, *shape[1:]))


def _check_range(name: str, shape: tuple[int, ...], given: ShapeRange) -> None:
    corners = (given.smallest, given.usual, given.largest)
    fits = all(len(corner) == len(shape) for corner in corners) and all(
        low <= usual <= high and (side == -1 or low == high == side)
        for side, low, usual, high in zip(shape, *corners, strict=True)
    )
    if not fits:
        text = ":".join("x".join(map(str, corner)) for corner in corners)
        raise BoxwrightError(
            f"--shape {name}={text} does not fit that input's shape, {list(shape)}: "
            "give three whole shapes, smallest first, that differ only where it has -1"
        )


def _attach_timings(config: Any, timing_file: Path) -> Any:
    saved = timing_file.read_bytes() if timing_file.is_file() else b""
    timings = config.create_timing_cache(saved)
    if not (timings and config.set_timing_cache(timings, False)):  # damaged: start afresh
        timings = config.create_timing_cache(b"")
        config.set_timing_cache(timings, False)
    return timings


def _provenance(plan_file: Path, plan: bytes) -> str:
    if origin := engine_cache.origin_of(plan_file):
        return f"it was built by {origin.tensorrt} for {origin.gpu}"
    # The header is not documented, so it only ever feeds this message.
    if plan[1:4] == b"trt" and len(plan) > 28:
        return f"its header says that TensorRT version {'.'.join(map(str, plan[24:28]))} built it"
    return "it does not start as a TensorRT engine does"


def _describe(gpu: Gpu) -> str:
    return f"{gpu.name} (compute capability {gpu.capability[0]}.{gpu.capability[1]})"


def _installed_gpus() -> str:
    try:
        return ", ".join(dict.fromkeys(_describe(gpu) for gpu in find_gpus()))
    except BoxwrightError as error:
        return f"no usable GPU ({error})"
