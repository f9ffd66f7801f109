"""The gateway's routes."""

import asyncio
import io
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path

from PIL import Image
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from boxwright_client import AsyncClient, Detections, InvalidInputError, ModelDescription, drawing
from boxwright_tools.detecting.records import json_record
from boxwright_tools.web import openapi, replies
from boxwright_tools.web.access import SiteGuard, check_key
from boxwright_tools.web.query import MEDIA_TYPES, Query, read_query
from boxwright_tools.web.settings import Settings
from boxwright_tools.web.uploads import Upload, read_upload, refuse_large_body

_PAGE = Path(__file__).with_name("page")
# Further requests wait unread, so memory does not grow with the number of callers.
_MOST_UPLOADS = 64
# A decoded picture may take hundreds of megabytes.
_MOST_DRAWINGS = 2
_JPEG_QUALITY = 92
_CAPPED_HEADER = "Boxwright-Capped"

_Endpoint = Callable[[Request], Awaitable[Response]]


def make_app(client: AsyncClient, settings: Settings) -> Starlette:
    """It closes `client` when it stops."""
    gateway = _Gateway(client, settings)

    def keyed(path: str, endpoint: _Endpoint, method: str = "GET") -> Route:
        async def checked(request: Request) -> Response:
            check_key(request, settings.api_key)
            return await endpoint(request)

        return Route(path, checked, methods=[method])

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        async with client:
            yield

    description = openapi.describe(needs_key=settings.api_key is not None)
    routes = [
        keyed("/detect/{name}", gateway.detect, "POST"),
        keyed("/models", gateway.models),
        keyed("/page/setup.json", gateway.page_setup),
        keyed("/page/samples/{number:int}", gateway.sample),
        Route("/openapi.json", lambda _: replies.json_response(description)),
        Route("/health", lambda _: replies.json_response({"status": "ok"})),
        Route("/", lambda _: FileResponse(_PAGE / "index.html")),
        Route("/docs", lambda _: FileResponse(_PAGE / "reference.html")),
        Mount("/page", StaticFiles(directory=_PAGE)),
    ]
    sharing = Middleware(
        CORSMiddleware,
        allow_origins=settings.origins,
        allow_methods=("GET", "POST"),
        allow_headers=("*",),
        allow_private_network=True,
        expose_headers=("Retry-After", "Server-Timing", _CAPPED_HEADER),
    )
    middleware = [Middleware(SiteGuard, settings), *([sharing] if settings.origins else [])]
    return Starlette(
        routes=routes, middleware=middleware, exception_handlers=replies.HANDLERS, lifespan=lifespan
    )


class _Gateway:
    def __init__(self, client: AsyncClient, settings: Settings) -> None:
        self._client = client
        self._settings = settings
        self._uploads = asyncio.Semaphore(_MOST_UPLOADS)
        self._drawers = ThreadPoolExecutor(_MOST_DRAWINGS)

    async def detect(self, request: Request) -> Response:
        query, limit = read_query(request), self._settings.max_body_bytes
        refuse_large_body(int(request.headers.get("content-length", 0)), limit)
        async with self._uploads:
            upload = await read_upload(request, limit)
            return await _while_wanted(request, self._answer(request.path_params["name"], upload, query))

    async def models(self, _: Request) -> Response:
        served = await self._client.models()
        return replies.json_response({"models": list(map(_listed, served))})

    async def page_setup(self, _: Request) -> Response:
        return replies.json_response(
            {
                "defaults": openapi.DEFAULTS,
                "max_body_bytes": self._settings.max_body_bytes,
                "samples": [path.name for path in self._settings.samples],
                "skeleton": drawing.COCO_SKELETON,
            }
        )

    async def sample(self, request: Request) -> Response:
        number = request.path_params["number"]
        if number >= len(self._settings.samples):
            raise HTTPException(404)
        return FileResponse(self._settings.samples[number], media_type="application/octet-stream")

    async def _answer(self, model: str, upload: Upload, query: Query) -> Response:
        started = time.perf_counter()
        found = await self._client.detect(model, upload.data, masks=query.masks, **query.parameters._asdict())
        headers = {"Server-Timing": f"detect;dur={1000 * (time.perf_counter() - started):.1f}"}
        if found.capped:  # a drawn picture has nowhere else to say so
            headers[_CAPPED_HEADER] = "true"
        if query.format == "json":
            body = f"{json_record(upload.name, found)}\n".encode()
        else:
            # Only now, when the server has held the picture to its limits, is it safe to decode.
            drawn = self._drawers.submit(self._drawn, upload.data, found, query.format)
            body = await asyncio.wrap_future(drawn)
        return Response(body, headers=headers, media_type=MEDIA_TYPES[query.format])

    def _drawn(self, picture: bytes, found: Detections, image_format: str) -> bytes:
        pixels, file = drawing.draw(picture, found, font=self._settings.font), io.BytesIO()
        try:
            Image.fromarray(pixels).save(file, image_format, quality=_JPEG_QUALITY)
        except (OSError, ValueError) as error:
            raise InvalidInputError(f"the picture is too large for {image_format}: use format=png") from error
        return file.getvalue()


async def _while_wanted(request: Request, answer: Coroutine[None, None, Response]) -> Response:
    """Cancels `answer`, and so the server's work on it, if the caller hangs up."""

    async def hang_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    answering, watching = asyncio.create_task(answer), asyncio.create_task(hang_up())
    try:
        await asyncio.wait([answering, watching], return_when=asyncio.FIRST_COMPLETED)
        if not answering.done():
            raise ClientDisconnect
        return answering.result()
    finally:
        answering.cancel()
        watching.cancel()


def _listed(model: ModelDescription) -> dict[str, object]:
    return {key: getattr(model, key) for key in openapi.MODEL_PROPERTIES}
