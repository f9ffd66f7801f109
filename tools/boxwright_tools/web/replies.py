"""What the gateway answers: the shapes of its JSON, and the status that each kind of failure gets.

The shapes only describe the API. Routes write their JSON themselves, which is quicker and matches `detect`.
"""

import json
from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from boxwright_client import errors
from boxwright_client.contract import Task

JSON = "application/json"
FILE_SCHEMA = {"type": "string", "format": "binary"}

_STATUS_BY_ERROR = {
    errors.InvalidInputError: 400,
    errors.ModelNotFoundError: 404,
    errors.ServerUnavailableError: 503,
    errors.RequestTimeoutError: 504,
    errors.BoxwrightError: 502,
}
_MEANING_BY_STATUS = {
    400: "A bad picture or parameter.",
    401: "The API key is missing or wrong.",
    403: "The request's Host or Origin is not allowed.",
    404: "The server has no such model.",
    408: "The upload stalled.",
    413: "The body is over the gateway's limit.",
    415: "The body is compressed.",
    502: "The server failed, or the model does not take pictures.",
    503: "The server is stopped, restarting or overloaded. Try again.",
    504: "The server did not answer in time.",
}


def _exactly(length: int, description: str | None = None) -> Any:
    return Field(min_length=length, max_length=length, description=description)


def _optional(description: str, length: int | None = None) -> Any:
    """A key that may be absent, which is not the same as null."""
    return Field(None, min_length=length, max_length=length, description=description)


class ScoredLabel(BaseModel):
    score: float = Field(description="From 0 to 1.")
    class_id: int = Field(description="The label's place among the model's labels.")
    label: str


class Mask(BaseModel):
    size: list[int] = _exactly(2, "Height and width.")
    counts: str


class Detection(ScoredLabel):
    """Each named stage of a chain adds a key, with its answer or null."""

    box: list[float] = _exactly(4, "x1, y1, x2, y2 in pixels of the upright picture.")
    mask: Mask = _optional("COCO's run-length encoding.")
    keypoints: list[Annotated[list[float], _exactly(3)]] = _optional("x, y and confidence of each point.")
    oriented_box: list[float] = _optional("Centre x, y, width, height, and angle in radians.", length=5)
    second: ScoredLabel | None = _optional(
        "The unnamed classifier's answer, or null if it skipped this object."
    )
    parent: int | None = _optional("In a chain of detectors, the row of the object that this one is in.")


class Answer(BaseModel):
    source: str = Field(description='The file\'s name, or "upload".')
    width: int = Field(description="Of the upright picture, in pixels.")
    height: int
    detections: list[Detection] = Field(description="Best first. A classifier gives one for each class.")
    capped: bool = _optional(
        "There, and true, if the answer reached max_detections or a limit of the model's own, or if the file "
        "has more pages or frames than the first. There may then be more objects."
    )


class Model(BaseModel):
    name: str
    task: Task
    versions: list[str] = Field(description="Those that are served.")
    input_size: list[int] | None = _exactly(2, "The network's height and width, if the model says.")
    labels: list[str] = Field(description="By class id.")
    second_labels: list[str] = Field(description="Those of a chain's unnamed classifier, if it has one.")
    prompting: dict[str, str | float] | None = Field(
        description="For a model that takes `classes` as prompts: its template, most_prompts, and default "
        "score_threshold and iou_threshold."
    )


class ModelList(BaseModel):
    models: list[Model]


class Liveness(BaseModel):
    status: str


class Error(BaseModel):
    error: str = Field(description="The cause and, where there is one, the fix.")


def failures(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """For a route's `responses`. Its "default" keeps FastAPI from listing a 422, which is never sent."""
    meanings = {str(status): _MEANING_BY_STATUS[status] for status in statuses}
    meanings["default"] = "Any other failure."
    return {status: {"model": Error, "description": meaning} for status, meaning in meanings.items()}


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Written as `detect --json` writes, with a line's end for a terminal."""
    return Response(json.dumps(content) + "\n", status, headers, JSON)


def error_response(status: int, cause: str, headers: Mapping[str, str] | None = None) -> Response:
    return json_response({"error": cause}, status, headers)


async def _explain(request: Request, error: Exception) -> Response:
    match error:
        case errors.BoxwrightError():
            status = next(status for kind, status in _STATUS_BY_ERROR.items() if isinstance(error, kind))
            return error_response(status, str(error), {"Retry-After": "1"} if status == 503 else None)
        case RequestValidationError():
            first = error.errors()[0]
            return error_response(400, f"{first['loc'][-1]}: {first['msg']}")
        case ClientDisconnect():
            return error_response(400, "the upload was cut short")
        case HTTPException(detail="Not Found" | "Method Not Allowed"):
            cause = (
                f"there is no {request.method} {request.scope['path']:.200}: "
                "use POST /detect/NAME or GET /models, as /openapi.json describes"
            )
            return error_response(error.status_code, cause, error.headers)
        case HTTPException():
            return error_response(error.status_code, error.detail, error.headers)
    return error_response(500, "the gateway failed; its log has the cause")


# With a handler for `Exception` alone, each of the others would also be logged as a crash.
HANDLERS: dict[Any, Any] = dict.fromkeys(
    (errors.BoxwrightError, RequestValidationError, ClientDisconnect, HTTPException, Exception), _explain
)
