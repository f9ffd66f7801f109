"""The routes that call the server: detecting the objects in an upload, and listing the models."""

import asyncio
import io
import time
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fastapi import APIRouter, Request, Response
from PIL import Image
from starlette.requests import ClientDisconnect

from boxwright_client import AsyncClient, Detections, InvalidInputError, drawing
from boxwright_tools.detecting.records import json_record
from boxwright_tools.web import replies
from boxwright_tools.web.query import MEDIA_TYPES, described_parameters, read_query
from boxwright_tools.web.settings import MOST_UPLOADS, GatewaySettings
from boxwright_tools.web.uploads import BODY_CONTENT, read_upload, refuse_large_body

CAPPED_HEADER = "Boxwright-Capped"

# A decoded picture may take hundreds of megabytes.
_MOST_DRAWINGS = 2
_JPEG_QUALITY = 92
_DRAWN = {media: {"schema": replies.FILE_SCHEMA} for media in MEDIA_TYPES.values() if media != replies.JSON}
_MODEL_IN_PATH = {
    "name": "name",
    "in": "path",
    "required": True,
    "description": "The model.",
    "schema": {"type": "string"},
}


def detection_router(client: AsyncClient, settings: GatewaySettings) -> APIRouter:
    router = APIRouter()
    uploads = asyncio.Semaphore(MOST_UPLOADS // settings.workers)
    drawers = ThreadPoolExecutor(max(1, _MOST_DRAWINGS // settings.workers))

    @router.post(
        "/detect/{name}",
        summary="Find the objects in a picture",
        response_model=replies.Answer,
        response_description="An Answer, or the drawn picture.",
        responses={
            200: {"content": _DRAWN},
            **replies.failures(400, 401, 403, 404, 408, 413, 415, 502, 503, 504),
        },
        openapi_extra={
            "parameters": [_MODEL_IN_PATH, *described_parameters()],
            "requestBody": {"required": True, "content": BODY_CONTENT},
        },
    )
    async def detect(request: Request) -> Response:
        model, accept = request.path_params["name"], request.headers.get("accept", "")
        parameters, masks, form = read_query(request.scope["query_string"], accept)

        async def answer(source: str, picture: bytes) -> Response:
            started = time.perf_counter()
            found = await client.detect(model, picture, masks=masks, **parameters.to_wire())
            headers = {"Server-Timing": f"detect;dur={1000 * (time.perf_counter() - started):.1f}"}
            if found.capped:  # a drawn picture has nowhere else to say so
                headers[CAPPED_HEADER] = "true"
            if form == "json":
                body = f"{json_record(source, found)}\n".encode()
            else:
                # The picture is safe to decode only now that the server has checked its size.
                body = await asyncio.wrap_future(drawers.submit(_drawn, picture, found, form, settings.font))
            return Response(body, headers=headers, media_type=MEDIA_TYPES[form])

        refuse_large_body(int(request.headers.get("content-length", 0)), settings.max_body_bytes)
        async with uploads:
            upload = await read_upload(request, settings.max_body_bytes)
            return await _while_wanted(request, answer(*upload))

    @router.head("/models", include_in_schema=False)
    @router.get(
        "/models",
        summary="List the models, with their tasks and labels",
        response_model=replies.ModelList,
        response_description="The served models.",
        responses=replies.failures(401, 403, 502, 503, 504),
    )
    async def models() -> Response:
        keys = replies.Model.model_fields
        listed = [
            {key: getattr(model, key) for key in keys}
            | {"prompting": model.prompting and model.prompting._asdict()}
            for model in await client.models()
        ]
        return replies.json_response({"models": listed})

    return router


def _drawn(picture: bytes, found: Detections, image_format: str, font: Path | None) -> bytes:
    pixels, file = drawing.draw(picture, found, font=font), io.BytesIO()
    try:
        Image.fromarray(pixels).save(file, image_format, quality=_JPEG_QUALITY)
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"the picture is too large for {image_format}: use format=png") from error
    return file.getvalue()


async def _while_wanted(request: Request, answer: Awaitable[Response]) -> Response:
    """Cancels `answer`, and so the server's work on it, if the caller hangs up."""
    answering = asyncio.current_task()
    assert answering is not None

    async def cancel_on_hang_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        answering.cancel()

    watching = asyncio.create_task(cancel_on_hang_up())
    try:
        return await answer
    except asyncio.CancelledError:
        if watching.done():
            raise ClientDisconnect from None
        raise
    finally:
        watching.cancel()
