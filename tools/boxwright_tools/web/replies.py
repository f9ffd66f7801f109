"""JSON responses, and the status that each kind of failure gets."""

import json
from collections.abc import Mapping

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from boxwright_client import errors

JSON = "application/json"

_STATUS_BY_ERROR = {
    errors.InvalidInputError: 400,
    errors.ModelNotFoundError: 404,
    errors.ServerUnavailableError: 503,
    errors.RequestTimeoutError: 504,
    errors.BoxwrightError: 502,
}


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Written as `detect --json` writes, with a line's end for a terminal."""
    return Response(json.dumps(content) + "\n", status, headers, JSON)


def error_response(status: int, cause: str, headers: Mapping[str, str] | None = None) -> Response:
    return json_response({"error": cause}, status, headers)


async def explain(request: Request, error: Exception) -> Response:
    if isinstance(error, errors.BoxwrightError):
        status = next(status for kind, status in _STATUS_BY_ERROR.items() if isinstance(error, kind))
        return error_response(status, str(error), {"Retry-After": "1"} if status == 503 else None)
    if isinstance(error, ClientDisconnect):
        return error_response(400, "the upload was cut short")
    if not isinstance(error, HTTPException):
        return error_response(500, "the gateway failed; its log has the cause")
    cause = error.detail
    if error.status_code in (404, 405):
        cause = (
            f"there is no {request.method} {request.scope['path']:.200}: "
            "use POST /detect/NAME or GET /models, as /openapi.json describes"
        )
    return error_response(error.status_code, cause, error.headers)


# `Exception` alone would also log each of the others as a crash.
HANDLERS = dict.fromkeys((errors.BoxwrightError, ClientDisconnect, HTTPException, Exception), explain)
