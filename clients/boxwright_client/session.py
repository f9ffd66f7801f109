"""What both clients do for one request: labels, retries, and errors that say what to do."""

import json
import random
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from boxwright_client import contract, wire
from boxwright_client.connecting import open_transport
from boxwright_client.detections import Detections
from boxwright_client.errors import (
    BoxwrightError,
    InvalidInputError,
    ModelNotFoundError,
    RequestTimeoutError,
    ServerError,
    ServerUnavailableError,
)
from boxwright_client.shared_frames import SharedFrames
from boxwright_client.transport import Call, ModelInfo, Query, Tls

DEFAULT_URL = "localhost:8001"
DEFAULT_TIMEOUT_S = 60.0
# Many quick tries, about 3.5 s in all: behind a balancer, every other one may reach the draining server.
DEFAULT_RETRIES = 20
_FIRST_PAUSE_S = 0.01
_PAUSE_GROWTH = 1.25
_LONGEST_PAUSE_S = 2.0
# A server restarted on another repository can give the same version number to other labels.
_INFO_LIFETIME_S = 5.0

_Result = TypeVar("_Result")


class Session:
    def __init__(
        self, url: str, timeout_s: float, retries: int, tls: Tls | None, shared_memory: bool
    ) -> None:
        if not 0 < timeout_s < float("inf") or retries < 0:
            raise InvalidInputError(
                f"the timeout must be above 0 and retries at least 0, not {timeout_s} and {retries}"
            )
        self.timeout_s = timeout_s
        self._url = url
        self._retries = retries
        self._transport = open_transport(url, tls)
        self._shared_frames = SharedFrames(self._transport) if shared_memory else None
        self._infos: dict[tuple[str, str], tuple[float, ModelInfo]] = {}

    def model_info(self, model: str, call: Call) -> ModelInfo:
        return self._retrying(lambda: self._info(model, "", call), model, call)

    def detect(self, query: Query, payloads: Sequence[wire.Payload], call: Call) -> list[Detections]:
        tensor = wire.input_tensor(payloads)
        sender = (self._shared_frames if tensor.name == contract.FRAME else None) or self._transport

        def attempt() -> list[Detections]:
            self._info(query.model, "", call)  # refuses what is no detector
            reply = sender.infer(query, tensor, call)
            return wire.read_detections(reply, self._info(query.model, reply.version, call).labels)

        return self._retrying(attempt, query.model, call)

    def close(self) -> None:
        if self._shared_frames is not None:
            self._shared_frames.close()
        self._transport.close()

    def _info(self, model: str, version: str, call: Call) -> ModelInfo:
        expires, info = self._infos.get((model, version), (0.0, None))
        now = time.monotonic()
        if info is None or now > expires:
            info = self._fetch_info(model, version, call)
            fresh = {key: entry for key, entry in self._infos.items() if entry[0] >= now}
            # Replaced whole, so that other threads need no lock.
            self._infos = {**fresh, (model, version): (now + _INFO_LIFETIME_S, info)}
        return info

    def _fetch_info(self, model: str, version: str, call: Call) -> ModelInfo:
        try:
            config = self._transport.model_config(model, version, call)
        except InvalidInputError as error:  # how older Tritons say it over HTTP
            raise ModelNotFoundError(str(error)) from error
        labels = config.parameters.get(contract.LABELS_PARAMETER)
        if labels is None or not set(contract.BOX_OUTPUTS) <= set(config.outputs):
            raise ServerError(f"{model!r} takes tensors, not pictures: call it with tritonclient")
        return ModelInfo(tuple(json.loads(labels)), config.max_batch, contract.DET_MASKS in config.outputs)

    def _retrying(self, attempt: Callable[[], _Result], model: str, call: Call) -> _Result:
        try:
            return self._with_back_off(attempt, call)
        except ModelNotFoundError as error:
            raise ModelNotFoundError(
                f"the server at {self._url} has no model {model!r}{self._name_hint(model, call)}: "
                "check the name, or make one with `boxwright build SOURCE --name NAME`"
            ) from error
        except ServerUnavailableError as error:
            raise ServerUnavailableError(
                f"the server at {self._url} is unavailable: start it with `boxwright serve`, "
                f"or check its address, load and TLS settings ({error})"
            ) from error
        except RequestTimeoutError as error:
            raise RequestTimeoutError(
                f"the server at {self._url} gave no answer in {call.timeout_s:g} s: "
                "check its load, or raise the timeout"
            ) from error

    def _name_hint(self, missing: str, call: Call) -> str:
        """The names come from the statistics, because `serve` closes the repository's index to clients."""
        detectors = []
        with suppress(BoxwrightError):
            for name in sorted(self._transport.model_names(call)):
                with suppress(BoxwrightError):
                    self._info(name, "", call)
                    detectors.append(name)
        if missing in detectors:
            return " (it has the model now, so a server was starting or draining)"
        return f" (it serves {', '.join(detectors)})" if detectors else ""

    def _with_back_off(self, attempt: Callable[[], _Result], call: Call) -> _Result:
        call.start()
        pause_s = _FIRST_PAUSE_S
        for _ in range(self._retries):
            try:
                return attempt()
            except (ServerUnavailableError, ModelNotFoundError):
                jittered_s = pause_s * random.uniform(0.5, 1.5)
                # Stop with the real cause, rather than make a last attempt that could only time out.
                if call.remaining_s < 2 * jittered_s + 0.1 or call.cancelled.wait(jittered_s):
                    raise
                pause_s = min(pause_s * _PAUSE_GROWTH, _LONGEST_PAUSE_S)
        return attempt()
