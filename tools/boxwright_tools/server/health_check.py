"""A health check that runs a real inference. It imports little, because a container runs it often."""

import json
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from typing import Any
from urllib.parse import quote

from boxwright_client import contract
from boxwright_client.errors import BoxwrightError

_SIDE = 8
_GREY_FRAME = {
    "name": contract.FRAME,
    "datatype": "UINT8",
    "shape": [1, _SIDE, _SIDE, 3],
    "data": [114] * (_SIDE * _SIDE * 3),
}


class Probe:
    def __init__(self, url: str, timeout_s: float) -> None:
        self._url = url.removeprefix("http://").rstrip("/")
        self._timeout_s = timeout_s

    def loaded_models(self) -> list[str]:
        """The models that clients call, taking an ensemble's step for its ensemble."""
        names = set()
        for model in self._call("models/stats")["model_stats"]:
            parameters = self._call(f"models/{quote(model['name'])}/config")["parameters"]
            names.add(parameters.get("served_name", {}).get("string_value", model["name"]))
        if not names:
            raise BoxwrightError(f"the server at {self._url} has no model loaded")
        return sorted(names)

    def check(self, name: str) -> str:
        """Says what was proved, or raises."""
        route = f"models/{quote(name, safe='')}"
        outputs = {output["name"] for output in self._call(route)["outputs"]}
        if not outputs.issuperset(contract.BOX_OUTPUTS):
            return "is loaded"  # made-up values could be invalid for an arbitrary graph
        try:
            reply = self._call(f"{route}/infer", {"inputs": [_GREY_FRAME]})
        except BoxwrightError as error:
            if "Exceeds maximum queue size" in str(error):
                return "is busy"  # restarting an overloaded server only makes matters worse
            raise BoxwrightError(f"{name}: {error}") from error
        size = next(output["data"] for output in reply["outputs"] if output["name"] == contract.IMAGE_SIZE)
        if size != [_SIDE, _SIDE]:
            raise BoxwrightError(f"{name} took a picture of {_SIDE}x{_SIDE} for one of {size}")
        return "answers"

    def _call(self, route: str, body: object = None) -> Any:
        try:
            with closing(HTTPConnection(self._url, timeout=self._timeout_s)) as connection:
                connection.request(
                    "POST" if body else "GET", f"/v2/{route}", json.dumps(body) if body else None
                )
                response = connection.getresponse()
                reply = json.loads(response.read())
        except (OSError, HTTPException, ValueError) as error:
            raise BoxwrightError(
                f"no answer from Triton's HTTP port at {self._url}: {error!s:.100}"
            ) from error
        if response.status != HTTPStatus.OK:
            raise BoxwrightError(reply.get("error", response.reason))
        return reply
