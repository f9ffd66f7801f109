"""What a served model's config says about it."""

import json
from dataclasses import dataclass

from boxwright_client import contract
from boxwright_client.errors import ServerError
from boxwright_client.pixel_values import ValueRange
from boxwright_client.transport import ModelConfig


@dataclass(frozen=True)
class ModelDescription:
    """`labels` is indexed by class id, and `second_labels` by the class id of a second stage."""

    name: str
    versions: tuple[str, ...]
    task: contract.Task
    labels: tuple[str, ...]
    second_labels: tuple[str, ...]
    max_batch: int
    outputs: tuple[str, ...]
    input_size: tuple[int, int] | None  # the network's height and width; older repositories do not say
    video_model: str | None = None  # and they have none
    value_range: ValueRange | None = None  # how it reads files of more than 8 bits
    keypoint_names: tuple[tuple[str, ...], ...] = ()  # by class id, where the model has them


def describe(name: str, config: ModelConfig) -> ModelDescription:
    parameters = config.parameters
    if contract.LABELS_PARAMETER not in parameters or not set(contract.BOX_OUTPUTS) <= set(config.outputs):
        raise ServerError(f"{name!r} takes tensors, not pictures: call it with tritonclient")
    older_task = '"segment"' if contract.DET_MASKS in config.outputs else '"detect"'
    size = json.loads(parameters.get(contract.INPUT_SIZE_PARAMETER, "null"))
    value_range = json.loads(parameters.get(contract.VALUE_RANGE_PARAMETER, "null"))
    return ModelDescription(
        name,
        tuple(config.versions),
        json.loads(parameters.get(contract.TASK_PARAMETER, older_task)),
        tuple(json.loads(parameters[contract.LABELS_PARAMETER])),
        tuple(json.loads(parameters.get(contract.SECOND_LABELS_PARAMETER, "[]"))),
        config.max_batch,
        tuple(config.outputs),
        size and (size[0], size[1]),
        json.loads(parameters.get(contract.VIDEO_MODEL_PARAMETER, "null")),
        tuple(value_range) if isinstance(value_range, list) else value_range,
        tuple(map(tuple, json.loads(parameters.get(contract.KEYPOINT_NAMES_PARAMETER, "[]")))),
    )
