"""The gateway's OpenAPI description. Its defaults and limits come from the contract."""

from importlib import metadata
from typing import Any, get_args

from boxwright_client import contract
from boxwright_tools.web.query import MEDIA_TYPES
from boxwright_tools.web.replies import JSON

_Schema = dict[str, Any]


def _of(kind: str, description: str = "", **rules: object) -> _Schema:
    return {"type": kind, **({"description": description} if description else {}), **rules}


def _list(items: _Schema, description: str = "", length: int | None = None) -> _Schema:
    lengths = {} if length is None else {"minItems": length, "maxItems": length}
    return _of("array", description, items=items, **lengths)


def _object(required: _Schema, description: str = "", **optional: _Schema) -> _Schema:
    return _of("object", description, required=list(required), properties=required | optional)


def _or_null(schema: _Schema) -> _Schema:
    return schema | {"type": [schema["type"], "null"]}


def _named(name: str) -> _Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _json(description: str, schema: _Schema) -> _Schema:
    return {"description": description, "content": {JSON: {"schema": schema}}}


DEFAULTS = contract.Parameters(iou_threshold=contract.Thresholds().iou_threshold)._asdict()
_NUMBER, _INTEGER, _TEXT = _of("number"), _of("integer"), _of("string")
_FILE = _of("string", format="binary")
_CLASS = {
    "score": _of("number", "From 0 to 1."),
    "class_id": _of("integer", "The label's place among the model's labels."),
    "label": _TEXT,
}

MODEL_PROPERTIES = {
    "name": _TEXT,
    "task": _of("string", enum=list(get_args(contract.Task))),
    "versions": _list(_TEXT, "Those that are served."),
    "input_size": _or_null(_list(_INTEGER, "The network's height and width, if the model says.", 2)),
    "labels": _list(_TEXT, "By class id."),
    "second_labels": _list(_TEXT, "Those of a second stage, if there is one."),
}
_SCHEMAS = {
    "Answer": _object(
        {
            "source": _of("string", 'The file\'s name, or "upload".'),
            "width": _of("integer", "Of the upright picture, in pixels."),
            "height": _INTEGER,
            "detections": _list(_named("Detection"), "Best first. A classifier gives one for each class."),
        },
        capped=_of(
            "boolean",
            "There, and true, if the answer reached max_detections or the model's own limit, "
            "so that the picture may hold more objects.",
        ),
    ),
    "Detection": _object(
        {"box": _list(_NUMBER, "x1, y1, x2, y2 in pixels of the upright picture.", 4), **_CLASS},
        mask=_object({"size": _list(_INTEGER, length=2), "counts": _TEXT}, "COCO's run-length encoding."),
        keypoints=_list(_list(_NUMBER, length=3), "x, y and confidence of each point."),
        oriented_box=_list(_NUMBER, "Centre x, y, width, height, and angle in radians.", 5),
        second=_or_null(
            _object(_CLASS, "A second stage's class_id, label and score; null if it skipped this.")
        ),
    ),
    "Model": _object(MODEL_PROPERTIES),
    "Error": _object({"error": _of("string", "The cause and, where there is one, the fix.")}),
}
_QUERY = {
    "score_threshold": _of("number", "Keep what scores above this.", minimum=0, maximum=1),
    "iou_threshold": _of(
        "number", "NMS drops a box that overlaps a better one by more.", minimum=0, maximum=1
    ),
    "max_detections": _of(
        "integer",
        f"The most objects to give. By default all, up to {contract.MOST_DETECTIONS:,}, "
        f"or {contract.MOST_TILED_DETECTIONS:,} with tiles.",
        minimum=1,
        maximum=contract.MOST_TILED_DETECTIONS,
    ),
    "classes": _of(
        "string",
        "Keep only these labels, each above its own score if it has one: person,car=0.6. "
        "Put a label that holds a comma or = in double quotes.",
    ),
    "tile_size": _of("integer", "Look at a large picture in tiles of this side. 0 is off.", minimum=0),
    "masks": _of("boolean", "Whether a segmenter gives its masks."),
    "format": _of(
        "string", "jpeg and png give the drawn picture. So does an Accept header.", enum=list(MEDIA_TYPES)
    ),
}
_BODIES = {
    "multipart/form-data": _object({"image": _FILE}, "One file, as curl -F image=@street.jpg sends it."),
    "application/octet-stream": _FILE | {"description": "The file itself. Any image/* type will do too."},
    JSON: _object(
        {"image": _TEXT}, '"image" is Base64 or a data: URL. "source" may name the picture.', source=_TEXT
    ),
}
_FAILURES = {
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


def describe(needs_key: bool) -> _Schema:
    keys = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "header": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
    }
    models = _json("The served models.", _object({"models": _list(_named("Model"))}))
    health = _json("The gateway is running. It does not ask the server.", _object({"status": _TEXT}))
    return {
        "openapi": "3.1.0",
        "info": {"title": "Boxwright", "version": metadata.version("boxwright")},
        "security": [{name: []} for name in keys if needs_key],
        "paths": {
            "/detect/{name}": {"post": _detect_operation()},
            "/models": {
                "get": {
                    "operationId": "models",
                    "summary": "List the models, with their tasks and labels",
                    "responses": {"200": models, **_failures(401, 403, 502, 503, 504)},
                }
            },
            "/health": {
                "get": {
                    "operationId": "health",
                    "summary": "Check that the gateway is alive",
                    "security": [],
                    "responses": {"200": health},
                }
            },
        },
        "components": {"schemas": _SCHEMAS, "securitySchemes": keys},
    }


def _detect_operation() -> _Schema:
    defaults = DEFAULTS | {"masks": True, "format": None}
    parameters = [
        {"name": "name", "in": "path", "required": True, "description": "The model.", "schema": _TEXT}
    ]
    for name, default in defaults.items():
        schema = _QUERY[name] | ({} if default is None else {"default": default})
        parameters.append(
            {"name": name, "in": "query", "description": schema.pop("description"), "schema": schema}
        )
    answers = {
        media: {"schema": _named("Answer") if media == JSON else _FILE} for media in MEDIA_TYPES.values()
    }
    return {
        "operationId": "detect",
        "summary": "Find the objects in a picture",
        "parameters": parameters,
        "requestBody": {
            "required": True,
            "content": {media: {"schema": schema} for media, schema in _BODIES.items()},
        },
        "responses": {
            "200": {"description": "An Answer, or the drawn picture.", "content": answers},
            **_failures(*_FAILURES),
        },
    }


def _failures(*statuses: int) -> _Schema:
    return {str(status): _json(_FAILURES[status], _named("Error")) for status in statuses}
