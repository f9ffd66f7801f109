"""What both clients do for one request: labels, retries, and errors that say what to do."""

import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from boxwright_client import contract, wire
from boxwright_client.back_off import BackOff
from boxwright_client.detections import Detections
from boxwright_client.errors import (
    BoxwrightError,
    InvalidInputError,
    ModelNotFoundError,
    OverloadedError,
    RequestTimeoutError,
    ServerError,
    ServerUnavailableError,
    WrongPortError,
)
from boxwright_client.frame_memory import FrameMemory
from boxwright_client.picture_inputs import ChannelOrder, Picture
from boxwright_client.previews import RecentPicture
from boxwright_client.server_urls import is_this_machine, open_transport, without_login
from boxwright_client.shared_frames import SharedFrames
from boxwright_client.transport import Call, Query, Tls
from boxwright_client.wire import ModelDescription, describe

_DEFAULT_URL = "localhost:8001"
DEFAULT_TIMEOUT_S = 60.0
# Many quick tries, about 3.5 s in all: behind a balancer, every other one may reach the draining server.
_FIRST_CONTACT_RETRIES = 20
_FIRST_PAUSE_S = 0.01
_PAUSE_GROWTH = 1.25
_OVERLOADED_PAUSE_GROWTH = 3  # each try adds to the load
_LONGEST_PAUSE_S = 2.0
_LONGEST_DEFAULT_PAUSE_S = 0.7
# A server restarted on another repository can give the same version number to other labels.
_DESCRIPTION_LIFETIME_S = 5.0
# A stopping server says for a moment that it is ready and has no models. After this long, believe it.
_EMPTY_SERVER_WAIT_S = 1.0
_NOT_READY = "it is starting or stopping, or could not load the model"
_UNLOADED = "has no available versions"  # Triton's words for a model that it has had
_JPEG_START = b"\xff\xd8"

_Result = TypeVar("_Result")


class _CachedDescription(NamedTuple):
    description: ModelDescription
    expires: float


class Session:
    def __init__(
        self,
        url: str | None,
        timeout_s: float,
        retries: int | None,
        tls: Tls | None,
        shared_memory: bool,
        retry_overload: bool,
    ) -> None:
        if not 0 < timeout_s < float("inf") or (retries or 0) < 0:
            raise InvalidInputError(
                f"the timeout must be above 0 and retries at least 0, not {timeout_s} and {retries}"
            )
        if url is None:
            url = os.environ.get("BOXWRIGHT_URL") or _DEFAULT_URL
        self.timeout_s = timeout_s
        self._url = without_login(url)
        self._retries, self._retry_overload = retries, retry_overload
        self.transport = open_transport(url, tls)
        self._shared_frames = SharedFrames(self.transport) if shared_memory else None
        self._frame_memory = FrameMemory() if is_this_machine(url) and not shared_memory else None
        self._descriptions: dict[tuple[str, str], _CachedDescription] = {}
        # Models that have answered before. If one goes missing, the server is restarting: that is waited out.
        self._answered: set[str] = set()
        self._closed = False

    def describe(self, model: str, call: Call) -> ModelDescription:
        return self._retrying(lambda: self._describe(model, "", call), model, call)

    def describe_again(self, model: str, call: Call) -> ModelDescription:
        """Asks the server even if the answer is remembered, since a rebuild may have replaced the model."""
        self._descriptions = {key: entry for key, entry in self._descriptions.items() if key[0] != model}
        return self.describe(model, call)

    def models(self, call: Call) -> list[ModelDescription]:
        return self._retrying(lambda: self._settled_models(call), "", call)

    def load(self, picture: Picture, channel_order: ChannelOrder) -> wire.Payload:
        return wire.load_payload(picture, channel_order, self._frame_memory)

    def most_pictures(self, query: Query) -> int:
        """In one request, as far as is known without asking. A picture's tiles fill batches by themselves."""
        known = self._descriptions.get((query.model, ""))
        return known.description.max_batch if known and not query.parameters.tile_size else 1

    def detect(self, query: Query, payloads: Sequence[wire.Payload], call: Call) -> list[Detections]:
        """`payloads` are of one kind."""
        try:
            return self._detect(query, payloads, call)
        except InvalidInputError:
            if not payloads[0].reference:
                raise
        # The server may be another user's, in a container, or of an older release.
        if len(payloads) > 1:
            return [self.detect(query, [payload], call)[0] for payload in payloads]
        found = self._detect(query, [payloads[0]._replace(reference=None)], call)
        self._stop_lending()
        return found

    def detect_together(self, query: Query, payloads: Sequence[wire.Payload], call: Call) -> list[Detections]:
        """For calls that share a request. JPEGs are lent, or each call would wait while they all travel."""
        first, memory = payloads[0], self._frame_memory
        if not memory or len(payloads) == 1 or first.frame_shape or first.data[:2] != _JPEG_START:
            return self.detect(query, payloads, call)
        copies = [copy for payload in payloads if (copy := memory.hold_jpeg(payload.data))]
        if len(copies) < len(payloads):
            return self.detect(query, payloads, call)
        lent = [each._replace(reference=copy[1]) for each, copy in zip(payloads, copies, strict=True)]

        def attempt() -> list[Detections]:
            with suppress(InvalidInputError):
                return self._attempt(query, lent, call)
            found = self._attempt(query, payloads, call)
            self._stop_lending()
            return found

        return self._retrying(attempt, query.model, call)

    def explained(self, error: BoxwrightError, model: str, call: Call) -> BoxwrightError:
        """A transport's error, with the server's address and what to do."""
        server = f"the server at {self._url}"
        match error:
            case ModelNotFoundError():
                return self._missing_model_error(
                    model, call, model in self._answered or _UNLOADED in str(error)
                )
            case WrongPortError():
                return WrongPortError(f"{self._url} is the wrong port, since {error}")
            case OverloadedError():
                return OverloadedError(f"{server} has more work than it can hold: try again later ({error})")
            case ServerUnavailableError():
                return ServerUnavailableError(
                    f"{server} is unavailable: start it with `boxwright serve`, "
                    f"or check its address, load and TLS settings ({error})"
                )
        return RequestTimeoutError(
            f"{server} gave no answer in {call.timeout_s:g} s: check its load, or raise the timeout"
        )

    def close(self) -> None:
        self._closed = True
        if self._shared_frames is not None:
            self._shared_frames.close()
        self.transport.close()
        self._stop_lending()

    def _stop_lending(self) -> None:
        if self._frame_memory:
            self._frame_memory.close()

    def _detect(self, query: Query, payloads: Sequence[wire.Payload], call: Call) -> list[Detections]:
        return self._retrying(lambda: self._attempt(query, payloads, call), query.model, call)

    def _attempt(self, query: Query, payloads: Sequence[wire.Payload], call: Call) -> list[Detections]:
        tensor = wire.input_tensor(payloads)
        sender = (self._shared_frames if tensor.name == contract.FRAME else None) or self.transport
        # Labels are fetched first: a draining server may answer the picture and nothing after it.
        model = self._describe(query.model, "", call)
        outputs = () if query.masks else [name for name in model.outputs if name != contract.DET_MASKS]
        try:
            reply = sender.infer(query._replace(outputs=outputs), tensor, call)
        except InvalidInputError:
            # A rebuild may have taken away an output that the request named.
            self._descriptions = {} if outputs else self._descriptions
            if self._describe(query.model, "", call).outputs == model.outputs:
                raise
            return self._attempt(query, payloads, call)
        if model.versions != (reply.version,):
            model = self._describe(query.model, reply.version, call)
        return wire.read_detections(reply, model, query, list(map(RecentPicture, payloads)))

    def _describe(self, model: str, version: str, call: Call) -> ModelDescription:
        found = self._descriptions.get((model, version))
        now = time.monotonic()
        if found is None or now > found.expires:
            found = _CachedDescription(
                self._fetch_description(model, version, call), now + _DESCRIPTION_LIFETIME_S
            )
            fresh = {key: entry for key, entry in self._descriptions.items() if entry.expires >= now}
            # Replaced whole, so that other threads need no lock.
            self._descriptions = {**fresh, (model, version): found}
            self._answered.add(model)
        return found.description

    def _fetch_description(self, model: str, version: str, call: Call) -> ModelDescription:
        try:
            config = self.transport.model_config(model, version, call)
        except InvalidInputError as error:  # how older Tritons say it over HTTP
            raise ModelNotFoundError(str(error)) from error
        return describe(model, config)

    def _served_models(self, call: Call) -> list[ModelDescription]:
        """The names come from the statistics, because `serve` closes the repository's index to clients."""
        served = []
        for name in sorted(self.transport.model_names(call)):
            with suppress(ModelNotFoundError, ServerError):  # an ensemble's step, or a `--tensors` model
                served.append(self._describe(name, "", call))
        return served

    def _settled_models(self, call: Call) -> list[ModelDescription]:
        """A server unloads every model before it stops or starts again, and goes on answering meanwhile."""
        until = time.monotonic() + min(_EMPTY_SERVER_WAIT_S, call.remaining_s / 2)
        while not (served := self._served_models(call)):
            if not self.transport.is_ready(call):
                raise ServerUnavailableError(_NOT_READY)
            if time.monotonic() > until or call.cancelled.wait(_EMPTY_SERVER_WAIT_S / 10):
                break
        return served

    def _retrying(self, attempt: Callable[[], _Result], model: str, call: Call) -> _Result:
        try:
            return self._with_back_off(attempt, model, call)
        except (ModelNotFoundError, ServerUnavailableError, RequestTimeoutError) as error:
            raise self.explained(error, model, call) from error

    def _missing_model_error(self, model: str, call: Call, is_known: bool) -> BoxwrightError:
        """Tells a wrong name from a model that is reloading.

        A server that is not ready proves nothing by itself, since one broken model keeps it so.
        """
        try:
            served = [each.name for each in self._settled_models(call)]
            is_loading = model in served or (is_known and not self.transport.is_ready(call))
        except ServerUnavailableError as error:
            return self.explained(error, model, call)
        except BoxwrightError:
            served, is_loading = [], False
        if is_loading:
            return self.explained(ServerUnavailableError(_NOT_READY), model, call)
        hint = f" (it serves {', '.join(served)})" if served else ""
        return ModelNotFoundError(
            f"the server at {self._url} has no model {model!r}{hint}: "
            "check the name, or make one with `boxwright build SOURCE --name NAME`"
        )

    def _with_back_off(self, attempt: Callable[[], _Result], model: str, call: Call) -> _Result:
        call.start()
        longest_s = _LONGEST_DEFAULT_PAUSE_S if self._retries is None else _LONGEST_PAUSE_S
        back_off = None  # made only once it is needed, since this is every request's path
        while True:
            try:
                return attempt()
            except (ServerUnavailableError, ModelNotFoundError) as error:
                back_off = back_off or BackOff(_FIRST_PAUSE_S, longest_s, jitter=0.5)
                if self._closed or back_off.retries >= self._retry_limit(error, model):
                    raise
                # A copy, since the error's traceback holds the request's bytes.
                call.last_error = type(error)(*error.args)
                growth = _OVERLOADED_PAUSE_GROWTH if isinstance(error, OverloadedError) else _PAUSE_GROWTH
                pause_s = back_off.next_pause_s(growth)
                # Stop with the real cause, rather than make a last attempt that could only time out.
                if call.remaining_s < 2 * pause_s + 0.1 or call.cancelled.wait(pause_s):
                    raise

    def _retry_limit(self, error: BoxwrightError, model: str) -> float:
        is_overloaded, is_known = isinstance(error, OverloadedError), model in self._answered
        if (is_overloaded and not self._retry_overload) or (
            isinstance(error, WrongPortError) and not is_known
        ):
            return 0
        if self._retries is not None:
            return self._retries
        return math.inf if is_known or is_overloaded else _FIRST_CONTACT_RETRIES
