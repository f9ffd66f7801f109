"""A health check that runs a real inference. It imports little, because a container runs it often."""

import struct
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from boxwright_client import contract
from boxwright_client.errors import (
    OVERLOADED,
    BoxwrightError,
    InvalidInputError,
    ModelNotFoundError,
    WrongPortError,
)
from boxwright_client.server_urls import open_transport, without_login
from boxwright_client.transport import Call, InputTensor, ModelConfig, Query, Transport

_SIDE = 8
_GREY_FRAME = InputTensor(contract.FRAME, "UINT8", (1, _SIDE, _SIDE, 3), [bytes([114]) * (_SIDE * _SIDE * 3)])

_Result = TypeVar("_Result")


def loaded_configs(transport: Transport, timeout_s: float) -> dict[str, ModelConfig]:
    """The config of every loaded model by its name, including the steps of ensembles."""
    configs = {}
    for name in sorted(transport.model_names(Call(timeout_s, cancellable=False))):
        with suppress(InvalidInputError, ModelNotFoundError):  # unloaded since
            configs[name] = transport.model_config(name, "", Call(timeout_s, cancellable=False))
    return configs


def served_name(name: str, config: ModelConfig) -> str:
    """The model that clients call, which for a step is its ensemble."""
    return config.parameters.get("served_name", name)


class HealthProbe:
    """Asks one server. A plain HOST:PORT is tried as HTTP, whose client imports faster, then as gRPC."""

    def __init__(self, url: str, timeout_s: float) -> None:
        self._url = url.strip()
        self._timeout_s = timeout_s
        self._may_be_grpc = "://" not in url
        self._transport = open_transport(f"http://{self._url}" if self._may_be_grpc else url, None)

    def close(self) -> None:
        self._transport.close()

    def loaded_models(self) -> list[str]:
        """The models that clients call, taking an ensemble's step for its ensemble."""
        configs = self._ask(lambda transport, _: loaded_configs(transport, self._timeout_s))
        if not configs:
            raise BoxwrightError(f"the server at {without_login(self._url)} has no model loaded")
        return sorted({served_name(name, config) for name, config in configs.items()})

    def check(self, name: str) -> str:
        """Checks one model, and says how far that went, as in "answers". Raises if the model fails."""
        config = self._ask(lambda transport, call: transport.model_config(name, "", call))
        if not set(config.outputs).issuperset(contract.BOX_OUTPUTS):
            return "is loaded"  # made-up values could be invalid for an arbitrary graph
        reads_text = contract.PROMPTING_PARAMETER in config.parameters
        query = Query(name, contract.Parameters(classes=contract.ANY_PROMPT if reads_text else None))
        try:
            reply = self._ask(lambda transport, call: transport.infer(query, _GREY_FRAME, call))
        except BoxwrightError as error:
            if OVERLOADED in str(error) or "Exceeds maximum queue size" in str(error):
                return "is busy"  # restarting an overloaded server only makes matters worse
            raise BoxwrightError(f"{name}: {error}") from error
        size = list(struct.unpack("<2i", reply.outputs[contract.IMAGE_SIZE]))
        if size != [_SIDE, _SIDE]:
            raise BoxwrightError(f"{name} took a picture of {_SIDE}x{_SIDE} for one of {size}")
        return "answers"

    def _ask(self, question: Callable[[Transport, Call], _Result]) -> _Result:
        try:
            return question(self._transport, Call(self._timeout_s, cancellable=False))
        except BoxwrightError as error:
            if not (self._may_be_grpc and isinstance(error, WrongPortError)):
                raise BoxwrightError(f"the server at {without_login(self._url)} failed: {error}") from error
        self._transport.close()
        self._transport, self._may_be_grpc = open_transport(self._url, None), False
        return self._ask(question)
