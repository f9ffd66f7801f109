"""Triton's model-control routes."""

import json
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from typing import NamedTuple
from urllib.parse import quote

from tritonclient.grpc import InferenceServerClient, InferenceServerException

from boxwright_client.errors import BoxwrightError
from boxwright_tools.server.settings import LOOPBACK, Settings

KEY_HEADER = "boxwright-key"
_TIMEOUT_S = 5
_ATTEMPTS = 4


class ModelState(NamedTuple):
    name: str
    version: int
    state: str  # READY, LOADING or UNLOADING


class Control:
    def __init__(self, settings: Settings, key: str, http_port: int) -> None:
        """`http_port` is Triton's own, behind the proxy."""
        self._http_port = http_port
        self._settings = settings
        self._key = key

    def load(self, name: str) -> None:
        """Returns when the model is ready, which can take minutes. On failure its old version serves on."""
        # Over HTTP a load blocks a thread that other connections share. Under TLS we hold no certificate for
        # gRPC, but then HTTP is closed to clients.
        if self._settings.tls:
            self._call("POST", f"repository/models/{quote(name)}/load", timeout_s=None)
            return
        url, options = self._settings.url("grpc"), [("grpc.enable_http_proxy", 0)]
        try:
            with InferenceServerClient(url, channel_args=options) as client:
                client.load_model(name, headers={f"triton-grpc-protocol-{KEY_HEADER}": self._key})
        except InferenceServerException as error:
            raise BoxwrightError(error.message().strip()) from error

    def unload(self, name: str) -> None:
        """Returns at once. The model takes no more requests, and finishes those that it has."""
        self._call("POST", f"repository/models/{quote(name)}/unload")

    def resident(self) -> set[ModelState]:
        """Every model version that holds workers or requests."""
        index = json.loads(self._call("POST", "repository/index"))
        # The index leaves out a model whose folder has gone, as an old version's steps have.
        ready = json.loads(self._call("GET", "models/stats"))["model_stats"]
        return {ModelState(row["name"], int(row["version"]), "READY") for row in ready} | {
            ModelState(row["name"], int(row["version"]), row["state"])
            for row in index
            if row.get("state") in ("READY", "LOADING", "UNLOADING")
        }

    def instance_count(self, name: str) -> int:
        groups = json.loads(self._call("GET", f"models/{quote(name)}/config"))["instance_group"]
        return sum(group["count"] * max(1, len(group["gpus"])) for group in groups)

    def _call(self, method: str, route: str, timeout_s: float | None = _TIMEOUT_S) -> bytes:
        for _ in range(_ATTEMPTS):
            try:
                with closing(HTTPConnection(LOOPBACK, self._http_port, timeout=timeout_s)) as connection:
                    connection.request(method, f"/v2/{route}", headers={KEY_HEADER: self._key})
                    response = connection.getresponse()
                    body = response.read()
            except TimeoutError:
                continue  # another connection may get a thread that no load is blocking
            except (OSError, HTTPException) as error:
                raise BoxwrightError(f"Triton does not answer: {error}") from error
            if response.status != HTTPStatus.OK:
                raise BoxwrightError(json.loads(body)["error"].strip())
            return body
        raise BoxwrightError("Triton does not answer in time")
