"""Triton's configs for one model version, made from its manifest through Triton's own schema."""

import json
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as schema
from tritonclient.utils import np_to_triton_dtype

from boxwright import wiring
from boxwright.manifest import Answer, Detector, Manifest, Prompting, Stage, Tensors, TensorSpec
from boxwright_client import contract
from boxwright_client.stage_answers import StageDescription
from boxwright_client.video import protocol
from boxwright_client.wire import PromptRules
from boxwright_tools.repository.names import STEP_VERSION, step_name, video_name

ModelConfig: TypeAlias = Any  # the schema's classes are made at run time

BACKEND = "boxwright"
METADATA_PARAMETER = "metadata"
# A step has one main instance, and two groups of reserves. Among idle instances, Triton's rate limiter picks
# the lowest product of executions and priority. So a reserve gets work only while those before it are busy.
_RESERVE_PRIORITIES = (1_000_000, 1_000_000_000)
_FIRST_RESERVE_GROUP_SIZE = 6
# A front spends about half a millisecond on a request, and a hundred cameras send up to 3,000 a second.
_GPU_VIDEO_INSTANCES = 3
# The runner refuses a stream over its limit with a message, but Triton makes one wait without a word.
# So Triton's limits on sequences are set well above the runner's limits on streams.
_SPARE_SEQUENCES = 1024
_SEQUENCE_IDLE_FACTOR = 3
_VIDEO_BATCH = 64
# This queue delay lets cameras' requests reach the runner in batches, which cost it much less.
_GPU_VIDEO_DELAY_US = 4000


def model_config(name: str, version: int, manifest: Manifest) -> ModelConfig:
    """The model that clients call. It serves `version` and no other."""
    if is_ensemble(manifest):
        config = _ensemble(name, version, manifest)
    else:
        (stage,) = wiring.stages(manifest)
        config = _stage_config(name, version, manifest, stage)
    config.name = name
    config.version_policy.specific.versions.append(version)
    if isinstance(manifest.model, Detector):
        for parameter, value in _description(manifest.model).items():
            config.parameters[parameter].string_value = json.dumps(value)
        config.parameters[contract.VIDEO_MODEL_PARAMETER].string_value = json.dumps(video_name(name, version))
        if value_range := manifest.serving.limits.value_range:
            config.parameters[contract.VALUE_RANGE_PARAMETER].string_value = json.dumps(value_range)
    elif manifest.model.metadata:
        # Ultralytics' client reads this as a Python literal.
        config.parameters[METADATA_PARAMETER].string_value = repr(manifest.model.metadata)
    return config


def step_configs(name: str, version: int, manifest: Manifest) -> dict[Stage, ModelConfig]:
    """The models behind an ensemble; none for other layouts."""
    stages = wiring.stages(manifest) if is_ensemble(manifest) else ()
    return {stage: _stage_config(name, version, manifest, stage) for stage in stages}


def video_configs(name: str, version: int, manifest: Manifest) -> dict[Stage, ModelConfig]:
    """The model that takes a detector's compressed video, in either layout; none for other models."""
    if not isinstance(manifest.model, Detector):
        return {}
    limits, kind = manifest.serving.limits, _instance_kind(manifest)
    config = _backend_config(name, manifest, "video")
    config.name, config.max_batch_size = video_name(name, version), _VIDEO_BATCH
    config.parameters[protocol.CODECS_PARAMETER].string_value = json.dumps(protocol.CODECS)
    count = _GPU_VIDEO_INSTANCES if kind == "KIND_GPU" else 1
    config.instance_group.add(name=step_name(name, version, "video"), kind=kind, count=count)
    batching = config.sequence_batching
    batching.oldest.max_candidate_sequences = limits.max_streams + _SPARE_SEQUENCES
    batching.oldest.max_queue_delay_microseconds = _GPU_VIDEO_DELAY_US if kind == "KIND_GPU" else 0
    batching.max_sequence_idle_microseconds = (
        _SEQUENCE_IDLE_FACTOR * limits.stream_idle_seconds * protocol.MICROSECONDS
    )
    return {"video": config}


def is_ensemble(manifest: Manifest) -> bool:
    return len(wiring.stages(manifest)) > 1


def render(config: ModelConfig) -> bytes:
    text: str = text_format.MessageToString(config, use_short_repeated_primitives=True)
    return text.encode()


def _description(detector: Detector) -> dict[str, object]:
    stages = _stage_descriptions(detector)
    second = next((each for each in stages if each[:2] == (contract.UNNAMED_STAGE, "class")), None)
    keypoint_names = [
        names for each in detector.detectors for names in each.keypoint_names or [()] * len(each.labels)
    ]
    return {
        contract.LABELS_PARAMETER: detector.served_labels,
        **({contract.PROMPTING_PARAMETER: _prompt_rules(detector.prompting)} if detector.prompting else {}),
        contract.TASK_PARAMETER: detector.task,
        contract.INPUT_SIZE_PARAMETER: (detector.recipe.height, detector.recipe.width),
        **({contract.SECOND_LABELS_PARAMETER: second.labels} if second else {}),
        **({contract.STAGES_PARAMETER: [stage._asdict() for stage in stages]} if stages else {}),
        **({contract.KEYPOINT_NAMES_PARAMETER: keypoint_names} if any(keypoint_names) else {}),
        **({contract.LEAST_SCORE_PARAMETER: least} if (least := detector.own_score_threshold) else {}),
    }


def _stage_descriptions(detector: Detector) -> list[StageDescription]:
    """Clients have no use for an alphabet, which can be long."""

    def described(answers: Sequence[Answer]) -> list[StageDescription]:
        return [
            StageDescription(each.name, each.kind, () if each.kind == "text" else each.labels)
            for each in answers
        ]

    return [
        each
        for stage in detector.stages
        for each in described(stage.answers) or [StageDescription(stage.name, "detector", stage.model.labels)]
    ] or described(detector.served_answers)


def _prompt_rules(prompting: Prompting) -> dict[str, object]:
    return {field: getattr(prompting, field) for field in PromptRules._fields}


def _stage_config(name: str, version: int, manifest: Manifest, stage: Stage) -> ModelConfig:
    serving = manifest.serving
    config, kind = _backend_config(name, manifest, stage), _instance_kind(manifest)
    config.name = step_name(name, version, stage)
    # The group's name shows in each instance's command line, where `serve` reads which model it belongs to.
    config.instance_group.add(name=config.name, kind=kind, count=1)
    # With the others in reserve, a light load stays on a few instances, whose CPU caches stay warm.
    others = serving.instances.get(stage, 1) - 1
    counts = (min(others, _FIRST_RESERVE_GROUP_SIZE), others - _FIRST_RESERVE_GROUP_SIZE)
    for number, (count, priority) in enumerate(zip(counts, _RESERVE_PRIORITIES, strict=True), 1):
        if count > 0:
            reserves = config.instance_group.add(name=f"{config.name}_{number}", kind=kind, count=count)
            reserves.rate_limiter.priority = priority

    if config.max_batch_size:
        config.dynamic_batching.SetInParent()
        config.dynamic_batching.max_queue_delay_microseconds = serving.queue_delay_us
    return config


def _backend_config(name: str, manifest: Manifest, stage: Stage) -> ModelConfig:
    config = _config_with_tensors(manifest, stage)
    config.backend = BACKEND
    config.parameters[wiring.STAGE_PARAMETER].string_value = stage
    config.parameters[wiring.SERVED_NAME_PARAMETER].string_value = name
    if stage != "tensors":
        for tensor in config.input:
            tensor.allow_ragged_batch = -1 in tensor.dims
    return config


def _instance_kind(manifest: Manifest) -> str:
    # Jetson's Python backend has no GPU tensors, so its instances use the GPU without telling Triton.
    on_gpu = manifest.serving.device == "gpu" and manifest.serving.target != "jetson"
    return "KIND_GPU" if on_gpu else "KIND_CPU"  # Triton starts `count` instances on every GPU


def _ensemble(name: str, version: int, manifest: Manifest) -> ModelConfig:
    config = _config_with_tensors(manifest, "fused")
    config.platform = "ensemble"
    for stage in wiring.stages(manifest):
        ports = wiring.ports(manifest, stage)
        config.ensemble_scheduling.step.add(
            model_name=step_name(name, version, stage),
            model_version=STEP_VERSION,
            input_map={spec.name: spec.name for spec in ports.inputs},
            output_map={spec.name: spec.name for spec in ports.outputs},
        )
    return config


def _config_with_tensors(manifest: Manifest, stage: Stage) -> ModelConfig:
    model = manifest.model
    batched = not isinstance(model, Tensors) or model.network.batched
    config = schema.ModelConfig(max_batch_size=manifest.serving.max_batch if batched else 0)
    ports = wiring.ports(manifest, stage)
    for spec in ports.inputs:
        config.input.add(**port(spec, batched), optional=stage in ("fused", "preprocess"))
    for spec in ports.beside_tensors:
        config.input.add(**port(spec, batched), optional=True)
    for spec in ports.outputs:
        config.output.add(**port(spec, batched))
    return config


def port(spec: TensorSpec, batched: bool) -> dict[str, object]:
    """The fields of a config's input or output."""
    kind = "STRING" if spec.dtype == "bytes" else np_to_triton_dtype(np.dtype(spec.dtype))
    # Triton has no scalars, so one is sent with the shape [1]. Only a batched model may reshape that to [].
    fields: dict[str, object] = {"name": spec.name, "data_type": f"TYPE_{kind}", "dims": spec.shape or (1,)}
    return {**fields, "reshape": {}} if batched and not spec.shape else fields
