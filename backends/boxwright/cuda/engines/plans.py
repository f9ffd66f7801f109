"""From an ONNX graph to a TensorRT engine.

Networks are strongly typed: precision is whatever the graph's casts and Q/DQ pairs say. That is the only
way in TensorRT 11 and RTX, and it works in 10.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from boxwright import progress
from boxwright.cache import cache_entry, digest, write_atomically
from boxwright.cuda.engines import plan_cache, tensorrt_api
from boxwright.cuda.engines.plan_cache import CachedEngine, Check, Origin
from boxwright.cuda.engines.shapes import batch_ranges, shape_ranges
from boxwright.cuda.probe import TURING, Gpu, describe_old_card, find_gpus
from boxwright.graph_files import GraphFiles
from boxwright.manifest import BuilderOptions, ChainStage, Detector, Graph, Manifest
from boxwright.sizing import MIB, batch_sizes, stage_batch_sizes
from boxwright_client.errors import BoxwrightError

_DEFAULT_OPTIONS = BuilderOptions()
# Their output sizes depend on the data, or they need a plugin that TensorRT-RTX does not run.
_NOT_IN_RTX = ("NonMaxSuppression", "NonZero", "RoiAlign")
_PLUGIN_REMEDY = "export the model without it, or name a library that implements it with --plugin"
# Beside the largest. Full TensorRT times its tactics again for each profile, which takes minutes.
_FULL_TENSORRT_BATCHES = (1, 4)


def batch_limit(manifest: Manifest, step: Graph) -> int:
    """The `max_batch` of a step's engine. As in Triton's configs, 0 means that there is no batch axis."""
    if step.batched:
        serving = manifest.serving
        if not isinstance(manifest.model, Detector):
            return serving.max_batch
        stage = _stage_of(manifest, step)
        return stage.batch_for(serving.largest_lane_batch) if stage else serving.largest_lane_batch
    return 1 if isinstance(manifest.model, Detector) else 0


def step_batch_sizes(manifest: Manifest, step: Graph) -> list[int]:
    """Those that a step's engine is run at."""
    if step.batched and (stage := _stage_of(manifest, step)):
        return stage_batch_sizes(stage, manifest.serving.largest_lane_batch)
    return batch_sizes(batch_limit(manifest, step))


def _stage_of(manifest: Manifest, step: Graph) -> ChainStage | None:
    stages = manifest.model.stages if isinstance(manifest.model, Detector) else ()
    return next((stage for stage in stages if step in stage.model.network), None)


def exact_batches(manifest: Manifest, step: Graph) -> list[int]:
    """The batch sizes that an exact engine has a profile for. It is up to twice as fast on a small batch."""
    if not isinstance(manifest.model, Detector) or manifest.builder.usual_batch is not None:
        return []
    largest = batch_limit(manifest, step)
    if tensorrt_api.is_rtx():
        return step_batch_sizes(manifest, step)
    # A Jetson has no memory to spare for a build beside a model that is being served.
    if manifest.serving.target == "jetson" or largest == 1:
        return []
    return [size for size in _FULL_TENSORRT_BATCHES if size < largest] + [largest]


def find_engine(
    graph: GraphFiles, max_batch: int, options: BuilderOptions, gpu: Gpu, exact: Sequence[int] = ()
) -> CachedEngine | None:
    return plan_cache.find(_key(graph, max_batch, options, exact), Origin(tensorrt_api.version(), str(gpu)))


def ensure_engine(
    graph: GraphFiles,
    max_batch: int,
    options: BuilderOptions,
    gpu: Gpu | None,
    exact: Sequence[int] = (),
    check: Check | None = None,
) -> CachedEngine:
    """The cached engine, built first if need be. `gpu` must be the calling thread's current CUDA device.

    With no GPU, TensorRT-RTX builds an engine that later calls take over for any GPU from Ampere on.
    """
    key = _key(graph, max_batch, options, exact)
    portable = Origin(tensorrt_api.version(), "any GPU from Ampere on")
    origin = Origin(tensorrt_api.version(), str(gpu)) if gpu else portable

    is_rtx, turn = tensorrt_api.is_rtx(), ExitStack()

    def build() -> bytes:
        if is_rtx and gpu and gpu.capability > TURING and (ready := plan_cache.find(key, portable)):
            return ready.plan.read_bytes()
        if gpu and not is_rtx:  # the turn lasts through the check, which would spoil another build's timings
            turn.enter_context(plan_cache.turn_on(gpu))
        with progress.reporting(f"building the engine of {graph}"):
            return build_plan(graph.read(), max_batch, options, gpu, exact)

    def check_or_forget_timings(built: CachedEngine) -> None:
        assert check is not None
        try:
            check(built)
        except BoxwrightError:
            with _timing_file(gpu) as file:
                file.unlink(missing_ok=True)  # or the next build would choose the same tactics
            raise

    with turn:
        return plan_cache.find_or_build(key, origin, build, check_or_forget_timings if check else None, graph)


def _key(graph: GraphFiles, max_batch: int, options: BuilderOptions, exact: Sequence[int]) -> str:
    hashes = [hashlib.sha256(file.read_bytes()).hexdigest() for file in graph if file]
    return digest(*hashes, max_batch, options, *exact)


def build_plan(
    graph: bytes | Path,
    max_batch: int,
    options: BuilderOptions = _DEFAULT_OPTIONS,
    gpu: Gpu | None = None,
    exact: Sequence[int] = (),
) -> bytes:
    """An engine for batches of 1 to `max_batch`, with a profile for each of `exact`. RTX needs no GPU."""
    check_options(options)
    builder = _new_builder()
    # TensorRT 10 offers DLA only to weakly typed networks, which are the ones with precision flags.
    weakly_typed = options.dla_core is not None and hasattr(tensorrt_api.load_tensorrt().BuilderFlag, "FP16")
    network, parser, problems = _parse(builder, graph, weakly_typed)
    if problems:
        raise refusal(problems)
    config = _configure(builder, options, gpu)
    _add_profiles(builder, network, config, max_batch, options, exact)
    if weakly_typed:
        _hold_types(network, config)
    with _saved_timings(config, gpu), tensorrt_api.logged_lines() as errors:
        plan = builder.build_serialized_network(network, config)
    del parser  # it owns the weights, so it had to live until here
    if plan is None:
        reasons = "; ".join(errors[:3]) or "it gave no reason"
        raise BoxwrightError(f"{tensorrt_api.version()} could not build an engine: {reasons}")
    return bytes(plan)


def refusal(problems: Iterable[str]) -> BoxwrightError:
    """The error for what `unsupported` found."""
    return BoxwrightError(f"{tensorrt_api.version()} cannot take this graph: {'; '.join(problems)}")


def unsupported(graph: bytes | Path, plugin_libraries: Iterable[str] = ()) -> list[str]:
    """What in this graph the installed TensorRT cannot take, each with its remedy."""
    tensorrt_api.load_plugins(plugin_libraries)
    _, parser, problems = _parse(_new_builder(), graph)
    # The parser stops at its first fault.
    further = _missing_operators(parser, graph) if problems else []
    return list(dict.fromkeys([*problems, *(_explain(operator, "plugin") for operator in further)]))


def check_options(options: BuilderOptions) -> None:
    """Refuse an option that the installed TensorRT lacks, or would ignore."""
    tensorrt_api.load_plugins(options.plugin_libraries)
    if options.dla_core is not None:
        cores = 0 if tensorrt_api.is_rtx() else getattr(_new_builder(), "num_DLA_cores", 0)
        if not 0 <= options.dla_core < cores:
            raise BoxwrightError(
                f"--dla-core {options.dla_core}: {tensorrt_api.version()} finds {cores} DLA cores here; "
                "it needs a Jetson that has one, and JetPack's TensorRT"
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
    """Cached for the life of the process, since a runtime has to outlive its engines."""
    try:
        runtime = tensorrt_api.load_tensorrt().Runtime(tensorrt_api.logger())
    except TypeError as error:  # what the bindings raise when TensorRT gives them nothing
        raise _no_start() from error
    if dla_core is not None:
        runtime.DLA_core = dla_core
    return runtime


def _new_builder() -> Any:
    try:
        return tensorrt_api.load_tensorrt().Builder(tensorrt_api.logger())
    except TypeError as error:
        raise _no_start() from error


def _no_start() -> BoxwrightError:
    """The error for a TensorRT that does not start, with the likeliest cause."""
    try:
        oldest = min(find_gpus(), key=lambda gpu: gpu.capability)
    except BoxwrightError as error:
        return BoxwrightError(f"{tensorrt_api.version()} does not start, since {error}")
    if oldest.capability < TURING:
        return BoxwrightError(f"{tensorrt_api.version()} does not start, since {describe_old_card(oldest)}")
    return BoxwrightError(
        f"{tensorrt_api.version()} does not start on this machine, with {_installed_gpus()}: see that it is "
        "built for the driver's CUDA (`boxwright doctor` shows that; CUDA 13 needs driver 580 or later)"
    )


def _parse(builder: Any, graph: bytes | Path, weakly_typed: bool = False) -> tuple[Any, Any, list[str]]:
    """The network, the parser that owns its weights, and the problems found."""
    trt = tensorrt_api.load_tensorrt()
    network = builder.create_network(
        0 if weakly_typed else 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    )
    parser = trt.OnnxParser(network, tensorrt_api.logger())
    with tensorrt_api.logged_lines():  # the parser's own errors say the same, and name the node
        parsed = parser.parse(graph if isinstance(graph, bytes) else graph.read_bytes())
    if not parsed:
        errors = (parser.get_error(index) for index in range(parser.num_errors))
        problems = [_explain(error.node_operator(), error.desc()) for error in errors]
        return network, parser, list(dict.fromkeys(problems)) or ["it is not a valid ONNX graph"]
    # RTX parses NMS, and fails only later and obscurely.
    has_nms = any(network.get_layer(index).type == trt.LayerType.NMS for index in range(network.num_layers))
    return network, parser, [_explain("NonMaxSuppression", "")] if has_nms and tensorrt_api.is_rtx() else []


def _missing_operators(parser: Any, graph: bytes | Path) -> list[str]:
    import onnx  # here, because a server has no other use for it

    model = onnx.load_from_string(graph if isinstance(graph, bytes) else graph.read_bytes())
    registry = tensorrt_api.load_tensorrt().get_plugin_registry()
    provided = {source.name for source in (*registry.all_creators, *model.functions)}
    return [
        operator
        for operator in dict.fromkeys(node.op_type for node in model.graph.node)
        if (operator in _NOT_IN_RTX and tensorrt_api.is_rtx())
        or not (operator in provided or parser.supports_operator(operator))
    ]


def _explain(operator: str, description: str) -> str:
    if operator in _NOT_IN_RTX and tensorrt_api.is_rtx():
        return f"it has no {operator} operator: use full TensorRT or --device cpu, or export without it"
    if "plugin" in description.lower():
        return f"it has no {operator} operator: {_PLUGIN_REMEDY}"
    return " ".join(f"{operator} {description}".split())


def _configure(builder: Any, options: BuilderOptions, gpu: Gpu | None) -> Any:
    trt = tensorrt_api.load_tensorrt()
    config = builder.create_builder_config()
    if options.workspace_mib:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace_mib * MIB)
    if options.sparse_weights:
        config.set_flag(trt.BuilderFlag.SPARSE_WEIGHTS)
    if options.dla_core is not None:
        config.default_device_type = trt.DeviceType.DLA
        config.DLA_core = options.dla_core
        config.set_flag(trt.BuilderFlag.GPU_FALLBACK)
    if tensorrt_api.is_rtx() and gpu and gpu.capability == TURING:  # its usual engines start at Ampere
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.SM75, 0)
    return config


def _hold_types(network: Any, config: Any) -> None:
    """Allow FP16 in a weakly typed network, but not for the arithmetic that the graph does in FP32."""
    trt = tensorrt_api.load_tensorrt()
    config.set_flag(trt.BuilderFlag.FP16)
    config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    for layer in map(network.get_layer, range(network.num_layers)):
        is_arithmetic = layer.type in (trt.LayerType.ELEMENTWISE, trt.LayerType.REDUCE, trt.LayerType.UNARY)
        if is_arithmetic and layer.get_output(0).dtype == trt.float32:
            layer.precision = trt.float32
            layer.set_output_type(0, trt.float32)


def _add_profiles(
    builder: Any,
    network: Any,
    config: Any,
    max_batch: int,
    options: BuilderOptions,
    exact: Sequence[int],
) -> None:
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    shapes = {tensor.name: tuple(tensor.shape) for tensor in inputs}
    varying = [name for name, shape in shapes.items() if -1 in shape]
    # With TensorRT-RTX every batch is padded to one of them. Full TensorRT has fewer, which cover the rest.
    smallest = exact if tensorrt_api.is_rtx() else [1 + batch for batch in (0, *exact)]
    profiles = [batch_ranges(shapes, *ends) for ends in zip(smallest, exact, strict=False)] or [
        shape_ranges(shapes, max_batch, options)
    ]
    for ranges in profiles if varying else ():
        profile = builder.create_optimization_profile()
        for name in varying:
            profile.set_shape(name, ranges[name].smallest, ranges[name].usual, ranges[name].largest)
        config.add_optimization_profile(profile)


@contextmanager
def _saved_timings(config: Any, gpu: Gpu | None) -> Iterator[None]:
    """Full TensorRT's builds share their timings of tactics, which take most of a build. RTX times none."""
    if tensorrt_api.is_rtx():
        yield
        return
    with _timing_file(gpu) as file:
        timings = config.create_timing_cache(file.read_bytes() if file.is_file() else b"")
        if not (timings and config.set_timing_cache(timings, False)):  # damaged: start afresh
            timings = config.create_timing_cache(b"")
            config.set_timing_cache(timings, False)
        yield
        with suppress(OSError):  # that only costs the next build time
            write_atomically(file, bytes(timings.serialize()))


@contextmanager
def _timing_file(gpu: Gpu | None) -> Iterator[Path]:
    with cache_entry("timing", digest(tensorrt_api.version(), str(gpu))) as folder:
        yield folder / "timings.cache"


def _provenance(plan_file: Path, plan: bytes) -> str:
    if origin := plan_cache.origin_of(plan_file):
        return f"it was built by {origin.tensorrt} for {origin.gpu}"
    # The header is not documented, so it only ever feeds this message.
    if plan[1:4] == b"trt" and len(plan) > 28:
        return f"its header says that TensorRT version {'.'.join(map(str, plan[24:28]))} built it"
    return "it does not start as a TensorRT engine does"


def _installed_gpus() -> str:
    try:
        return ", ".join(dict.fromkeys(map(str, find_gpus())))
    except BoxwrightError as error:
        return f"no usable GPU ({error})"
