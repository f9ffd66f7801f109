"""The routes of cameras: their settings, health and pictures."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Header, HTTPException, Query, Request, Response
from fastapi.responses import StreamingResponse

from boxwright_client import InvalidInputError
from boxwright_client.video.worker import Errand
from boxwright_tools.cameras.camera_json import shown_settings, written_settings
from boxwright_tools.cameras.footage import LatestFrame
from boxwright_tools.cameras.live_view import LiveFrame
from boxwright_tools.cameras.watch import Watch
from boxwright_tools.cameras.watch_file import NameTakenError, UneditableError
from boxwright_tools.cameras.watched_camera import WatchedCamera
from boxwright_tools.web.replies import JSON, json_response

JPEG = "image/jpeg"
Width = Annotated[
    int | None, Query(ge=16, le=16384, description="Shrinks the picture to this many pixels across.")
]

_PICTURE_TIMEOUT_S = 10
_LIVE_STEP_S = 0.1
_MOST_BODY_BYTES = 200_000
_SETTINGS_BODY = {
    "requestBody": {
        "required": True,
        "content": {JSON: {"schema": {"type": "object"}, "example": {"url": "rtsp://camera/live"}}},
    }
}


def camera_router(watch: Watch, is_stopping: Callable[[], bool]) -> APIRouter:
    router, service = APIRouter(prefix="/cameras"), watch.service
    # By camera, so that all of its viewers share each frame: when the latest was asked for, and its answer.
    live_frames: dict[str, tuple[float, asyncio.Task[bytes | None]]] = {}

    def find(name: str) -> WatchedCamera:
        if (camera := service.cameras.get(name)) is None:
            raise HTTPException(404, f"there is no camera {name!r:.100}")
        return camera

    def describe(camera: WatchedCamera) -> dict[str, Any]:
        settings = shown_settings(written_settings(camera.settings, camera.node)) | {"size": camera.size}
        return {"name": camera.name, **settings, "health": camera.health, "counts": camera.counts()}

    async def picture(name: str, errand: Callable[[int], Errand]) -> bytes | None:
        with suppress(asyncio.TimeoutError):
            return await asyncio.wait_for(
                asyncio.wrap_future(service.picture(name, errand)), _PICTURE_TIMEOUT_S
            )
        return None

    async def live_parts(name: str) -> AsyncIterator[bytes]:
        try:
            while name in service.cameras and not is_stopping():
                asked_at, answer = live_frames.get(name, (0.0, None))
                if answer is None or (answer.done() and time.monotonic() > asked_at + _LIVE_STEP_S / 2):
                    asked_at, answer = time.monotonic(), asyncio.create_task(picture(name, LiveFrame))
                    live_frames[name] = asked_at, answer
                if jpeg := await asyncio.shield(answer):
                    yield b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (
                        len(jpeg),
                        jpeg,
                    )
                await asyncio.sleep(max(0, asked_at + _LIVE_STEP_S - time.monotonic()))
        finally:
            live_frames.pop(name, None)

    @router.get("", summary="List the cameras, with their settings, health and totals")
    async def list_cameras() -> Response:
        return json_response({"cameras": list(map(describe, service.cameras.values()))})

    @router.get("/{name:path}/latest.jpg", summary="Get a camera's newest frame", response_class=Response)
    async def latest_frame(
        name: str,
        width: Width = None,
        quick: Annotated[
            bool, Query(description="The newest key frame will do, which is far cheaper.")
        ] = False,
    ) -> Response:
        camera = find(name)
        if jpeg := await picture(name, partial(LatestFrame, width=width, is_quick=quick)):
            return Response(jpeg, media_type=JPEG)
        reason = camera.health["reason"] or "try again in a moment"
        raise HTTPException(503, f"{name} has no picture now: {reason}", {"Retry-After": "1"})

    @router.get(
        "/{name:path}/live",
        summary="Watch a camera as MJPEG, with its objects drawn",
        response_class=Response,
    )
    async def live_view(name: str) -> Response:
        find(name)
        return StreamingResponse(live_parts(name), media_type="multipart/x-mixed-replace; boundary=frame")

    @router.get("/{name:path}", summary="Get a camera's settings, health and totals")
    async def get_camera(name: str) -> Response:
        return json_response(describe(find(name)))

    @router.put("/{name:path}", summary="Add a camera, or replace its settings", openapi_extra=_SETTINGS_BODY)
    async def put_camera(
        name: str,
        request: Request,
        if_none_match: Annotated[str | None, Header(description="With *, it only adds.")] = None,
    ) -> Response:
        sent = await _json_body(request)
        with _refusals():
            is_new = await asyncio.to_thread(watch.file.put, name, sent, if_none_match == "*")
        await asyncio.to_thread(service.catch_up)
        return json_response(describe(find(name)), 201 if is_new else 200)

    @router.delete("/{name:path}", summary="Remove a camera; its history stays", status_code=204)
    def delete_camera(name: str) -> Response:
        with _refusals():
            if not watch.file.delete(name):
                raise HTTPException(404, f"there is no camera {name!r:.100}")
        service.catch_up()
        return Response(status_code=204)

    return router


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except (UneditableError, NameTakenError) as error:
        raise HTTPException(409 if isinstance(error, UneditableError) else 412, str(error)) from None
    except RecursionError:
        raise InvalidInputError("the settings are nested too deeply") from None


async def _json_body(request: Request) -> object:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _MOST_BODY_BYTES:
            raise HTTPException(413, f"a camera's settings are at most {_MOST_BODY_BYTES:,} bytes")
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        raise InvalidInputError('the body must be JSON, such as {"url": "rtsp://camera/live"}') from None
