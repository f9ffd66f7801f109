"""What a served model's config says about it."""

import json
from dataclasses import dataclass

from boxwright_client import contract
from boxwright_client.errors import ServerError
from boxwright_client.transport import ModelConfig, ModelInfo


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

    @property
    def info(self) -> ModelInfo:
        return ModelInfo(self.labels, self.max_batch, contract.DET_MASKS in self.outputs)


def describe(name: str, config: ModelConfig) -> ModelDescription:
    parameters = config.parameters
    if contract.LABELS_PARAMETER not in parameters or not set(contract.BOX_OUTPUTS) <= set(config.outputs):
        raise ServerError(f"{name!r} takes tensors, not pictures: call it with tritonclient")
    older_task = '"segment"' if contract.DET_MASKS in config.outputs else '"detect"'
    size = json.loads(parameters.get(contract.INPUT_SIZE_PARAMETER, "null"))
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
    )
