"""From a source to a published model version."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

import onnx
from msgspec import structs

from boxwright import wiring
from boxwright.cuda import engines, probe
from boxwright.cuda.engines import tensorrt_api
from boxwright.manifest import BuilderOptions, Device, Layout, Manifest, Serving, Stage
from boxwright_client.errors import BoxwrightError
from boxwright_tools import repository
from boxwright_tools.building import sources, tensors
from boxwright_tools.building.chains import StageOptions, check_stages, with_stages
from boxwright_tools.building.precision import PrecisionOptions, apply_options
from boxwright_tools.building.source_options import SourceOptions
from boxwright_tools.console import log
from boxwright_tools.repository.prepared_model import Prepared


@dataclass(frozen=True, kw_only=True)
class BuildOptions:
    """Whatever is None or empty takes its default."""

    source: SourceOptions = field(default_factory=SourceOptions)
    stages: tuple[StageOptions, ...] = ()
    layout: Layout | None = None
    device: Device | Literal["auto"] = "auto"
    target: Literal["server", "jetson"] = "server"
    max_batch: int | None = None
    instances: Mapping[str, int] = field(default_factory=dict)  # by stage; "" is every stage
    queue: Mapping[str, int] = field(default_factory=dict)  # fields of `Serving`
    limits: Mapping[str, int] = field(default_factory=dict)  # fields of `Limits`
    precision: PrecisionOptions = field(default_factory=PrecisionOptions)
    builder: BuilderOptions = field(default_factory=BuilderOptions)

    @property
    def suits_native(self) -> bool:
        """Whether nothing is set that Triton's own TensorRT backend would ignore."""
        source = SourceOptions(tensors=self.source.tensors)
        device = self.device if self.device == "gpu" else "auto"
        return self == BuildOptions(
            source=source, device=device, target=self.target, max_batch=self.max_batch
        )


class BuiltModel(NamedTuple):
    version: int
    manifest: Manifest


def build_model(source: str, name: str, repo: Path, options: BuildOptions) -> BuiltModel:
    """Nothing in `repo` changes unless every step succeeds."""
    repository.check_name(name)
    options.precision.check()
    if options.builder.plugin_libraries:
        # A ready engine cannot be read without its plugins.
        tensorrt_api.load_plugins(options.builder.plugin_libraries)
    source_options = replace(options.source, trial_images=options.precision.images)
    prepared = prepare_stages(source, source_options, options.stages)
    serving = _serving(prepared, _choose_device(prepared, options), options)
    prepared = replace(prepared, manifest=structs.replace(prepared.manifest, serving=serving))
    precision = replace(options.precision, skip_photos=options.source.skip_checks)
    prepared = apply_options(tensors.with_shape_ranges(prepared), precision, options.builder)
    return BuiltModel(repository.publish(repo, name, prepared), prepared.manifest)


def prepare_stages(source: str, options: SourceOptions, stages: Sequence[StageOptions]) -> Prepared:
    check_stages(stages, options)
    return with_stages(sources.prepare(source, options), stages, options)


def default_name(source: str) -> str:
    path = Path(source)
    stem = path.stem if path.is_file() else path.resolve().name
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", stem).strip("_.-")
    if not name:
        raise BoxwrightError(f"{stem!r} makes no model name, which must be ASCII; give one with --name")
    return name


def tensorrt_problems(models: Iterable[onnx.ModelProto], builder: BuilderOptions) -> list[str]:
    graphs = (model.SerializeToString() for model in models)
    found = (problem for graph in graphs for problem in engines.unsupported(graph, builder.plugin_libraries))
    return list(dict.fromkeys(found))


def _choose_device(prepared: Prepared, options: BuildOptions) -> Device:
    if options.device == "cpu":
        return "cpu"
    required = options.device == "gpu" or options.target == "jetson" or bool(prepared.plans)
    try:
        gpu = probe.find_gpus()[0]
        tensorrt = tensorrt_api.version()
    except BoxwrightError as error:
        if required:
            log.print(f"Building for a GPU, although this machine cannot serve on one: {error}.")
            return "gpu"
        log.print(f"Chose the CPU and ONNX Runtime, because {error}.")
        return "cpu"
    if required:
        return "gpu"
    if problems := tensorrt_problems(prepared.graphs.values(), options.builder):
        log.print(
            f"Chose the CPU and ONNX Runtime, because {tensorrt} cannot build this: {'; '.join(problems)}."
        )
        return "cpu"
    log.print(f"Chose the GPU, because this machine has {gpu.name} and {tensorrt}.")
    return "gpu"


def _serving(prepared: Prepared, device: Device, options: BuildOptions) -> Serving:
    usual = repository.default_serving(options.layout, device, options.target, options.max_batch, prepared)
    stages = wiring.stages(structs.replace(prepared.manifest, serving=usual))
    if unknown := options.instances.keys() - {"", *stages}:
        raise BoxwrightError(f"--instances names {min(unknown)!r}, but the stages are {', '.join(stages)}")
    instances: dict[Stage, int] = dict(usual.instances)
    for stage in stages:
        if count := options.instances.get(stage, options.instances.get("")):
            instances[stage] = count
    limits = structs.replace(usual.limits, value_range=options.source.value_range, **options.limits)
    serving = structs.replace(usual, instances=instances, limits=limits, **options.queue)
    if serving.lanes and "tensors" in stages:
        raise BoxwrightError("--lanes is for a detector; with --tensors, use --instances")
    return serving
