"""Triton's model-control routes."""

import json
import secrets
import socket
import threading
from contextlib import closing, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from typing import NamedTuple
from urllib.parse import quote

from google.protobuf import json_format
from tritonclient.grpc import InferenceServerClient, InferenceServerException

from boxwright_client.errors import BoxwrightError
from boxwright_tools.repository.configs import ModelConfig
from boxwright_tools.server.run_folder import RunFolder
from boxwright_tools.server.settings import KEY_HEADER, ServerSettings

_TIMEOUT_S = 5
_ATTEMPTS = 4
# Triton works on this many loads at once. Over HTTP, each blocks one of its eight threads.
_LOADS_AT_ONCE = 4


class ModelState(NamedTuple):
    name: str
    version: int
    state: str  # READY, LOADING or UNLOADING


class _UnixConnection(HTTPConnection):
    def __init__(self, path: str, timeout_s: float | None) -> None:
        super().__init__("triton")
        self._path, self._timeout_s = path, timeout_s

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self._timeout_s)
        self.sock.connect(self._path)


class ModelControl:
    """Controls one run of Triton. Each run has new keys, so a late call cannot act on the next run."""

    def __init__(self, settings: ServerSettings, folder: RunFolder) -> None:
        self.http_key, self.grpc_key = secrets.token_hex(16), secrets.token_hex(16)
        self._folder = folder
        self._settings = settings
        self._http_loads = threading.Semaphore(_LOADS_AT_ONCE)

    def load(self, name: str, config: ModelConfig | None = None) -> None:
        """Returns when the model is ready, which can take minutes. On failure its old version serves on.

        `config` takes the place of the one in the model's folder.
        """
        text = config and json_format.MessageToJson(config, preserving_proto_field_name=True)
        # Over HTTP a load blocks a thread that other connections share, so gRPC is tried first. It cannot be
        # used under TLS, for which we hold no certificate, or if the guard could not give Triton the key.
        if not self._settings.tls:
            url = self._folder.grpc_url if self._settings.is_private else self._settings.url("grpc")
            options = [("grpc.enable_http_proxy", 0)]
            try:
                with InferenceServerClient(url, channel_args=options) as client:
                    client.load_model(name, {f"triton-grpc-protocol-{KEY_HEADER}": self.grpc_key}, text)
                return
            except InferenceServerException as error:
                if "protocol is restricted" not in error.message():
                    raise BoxwrightError(error.message().strip()) from error
        body = text and json.dumps({"parameters": {"config": text}})
        with self._http_loads:
            with suppress(OSError):
                self._folder.load_file.touch()
            self._call("POST", f"repository/models/{quote(name)}/load", body, timeout_s=None)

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

    def _call(
        self, method: str, route: str, body: str | None = None, timeout_s: float | None = _TIMEOUT_S
    ) -> bytes:
        for _ in range(_ATTEMPTS):
            try:
                with closing(_UnixConnection(self._folder.socket("http"), timeout_s)) as connection:
                    connection.request(method, f"/v2/{route}", body, {KEY_HEADER: self.http_key})
                    response = connection.getresponse()
                    reply = response.read()
            except TimeoutError:
                continue  # another connection may get a thread that no load is blocking
            except (OSError, HTTPException) as error:
                raise BoxwrightError(f"Triton does not answer: {error}") from error
            if response.status != HTTPStatus.OK:
                raise BoxwrightError(json.loads(reply)["error"].strip())
            return reply
        raise BoxwrightError("Triton does not answer in time")
