"""What a running server has loaded. It imports little, as `health_check` must."""

from contextlib import suppress

from boxwright_client.errors import InvalidInputError, ModelNotFoundError
from boxwright_client.transport import Call, ModelConfig, Transport


def loaded_configs(transport: Transport, timeout_s: float) -> dict[str, ModelConfig]:
    """By name, ensembles' steps included."""
    configs = {}
    for name in sorted(transport.model_names(Call(timeout_s, cancellable=False))):
        with suppress(InvalidInputError, ModelNotFoundError):  # unloaded since
            configs[name] = transport.model_config(name, "", Call(timeout_s, cancellable=False))
    return configs


def served_name(name: str, config: ModelConfig) -> str:
    """The model that clients call, which for a step is its ensemble."""
    return config.parameters.get("served_name", name)
