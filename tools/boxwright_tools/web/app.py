"""The gateway's FastAPI app: its routers, the checks in front of them, and the page."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib import metadata
from pathlib import Path

from fastapi import APIRouter, FastAPI, HTTPException, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from boxwright_client import AsyncClient, drawing
from boxwright_client.contract import PARAMETER_RULES
from boxwright_tools.web import replies
from boxwright_tools.web.access import SiteGuard, key_check
from boxwright_tools.web.detection import CAPPED_HEADER, detection_router
from boxwright_tools.web.settings import GatewaySettings

_PAGE = Path(__file__).with_name("page")
_READING = ["GET", "HEAD"]


def make_app(
    client: AsyncClient,
    settings: GatewaySettings,
    routers: Sequence[APIRouter] = (),
    open_routers: Sequence[APIRouter] = (),
) -> FastAPI:
    """Further `routers` get the same key, site checks, errors and API page; `open_routers` all but the key.

    It closes `client` at its end.
    """

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with client:
            yield

    app = FastAPI(
        title="Boxwright",
        version=metadata.version("boxwright"),
        # FastAPI's own API pages load their scripts from a CDN.
        docs_url=None,
        redoc_url=None,
        # By default it reports requests to any OpenTelemetry that the environment sets up.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=replies.HANDLERS,
        lifespan=lifespan,
    )
    keyed = [detection_router(client, settings), _page_data_router(settings), *routers]
    for router in keyed:
        app.include_router(
            router, dependencies=[key_check(settings.api_key)] if settings.api_key is not None else []
        )
    for router in (*open_routers, _open_router):
        app.include_router(router)
    app.mount("/page", StaticFiles(directory=_PAGE))
    if settings.origins:
        methods = {
            name for router in keyed for route in router.routes for name in getattr(route, "methods", ())
        }
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.origins,
            allow_methods=sorted(methods - {"HEAD"}),
            allow_headers=("*",),
            allow_private_network=True,
            expose_headers=("Retry-After", "Server-Timing", CAPPED_HEADER),
        )
    app.add_middleware(SiteGuard, settings)  # the last to be added is the first to see a request
    return app


def _page_data_router(settings: GatewaySettings) -> APIRouter:
    router = APIRouter(prefix="/page", include_in_schema=False)

    @router.api_route("/setup.json", methods=_READING)
    async def setup() -> Response:
        return replies.json_response(
            {
                "defaults": {name: rule.usual_value for name, rule in PARAMETER_RULES.items()},
                "limits": {name: rule.limits for name, rule in PARAMETER_RULES.items() if rule.limits},
                "max_body_bytes": settings.max_body_bytes,
                "samples": [path.name for path in settings.samples],
                "skeleton": drawing.COCO_SKELETON,
            }
        )

    @router.api_route("/samples/{number:int}", methods=_READING)
    async def sample(number: int) -> Response:
        if number >= len(settings.samples):
            raise HTTPException(404)
        return FileResponse(settings.samples[number], media_type="application/octet-stream")

    return router


# These need no key, so that a probe can call them and the page can load and ask for it.
_open_router = APIRouter()


@_open_router.head("/health", include_in_schema=False)
@_open_router.get(
    "/health",
    summary="Check that the gateway is alive",
    response_model=replies.Liveness,
    response_description="The gateway is running. It does not ask the server.",
)
async def health() -> Response:
    return replies.json_response({"status": "ok"})


@_open_router.api_route("/", methods=_READING, include_in_schema=False)
async def playground() -> Response:
    return FileResponse(_PAGE / "index.html")


@_open_router.api_route("/docs", methods=_READING, include_in_schema=False)
async def reference() -> Response:
    return FileResponse(_PAGE / "reference.html")
