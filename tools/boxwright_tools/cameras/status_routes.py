"""The routes that say how the service is, for people, probes and Prometheus, and the files of its page."""

from collections.abc import Iterator
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from boxwright_tools.cameras.history import DISK
from boxwright_tools.cameras.watch import Watch
from boxwright_tools.web.replies import json_response

PAGE_PATH = "watch/"
_FATES = {"frames": "answered", "dropped": "dropped", "thinned": "thinned", "damaged": "damaged"}


def status_router(watch: Watch) -> APIRouter:
    router, registry = APIRouter(), CollectorRegistry()
    registry.register(_Metrics(watch))

    @router.get("/status", summary="Get what is wrong at present, and whether the file can be edited")
    def get_status() -> Response:
        file = watch.file
        return json_response(
            {
                "file": file.path.name,
                "editable": file.why_read_only() is None,
                "model": file.settings.defaults.query.model or None,
                "problems": watch.problems.all(),
            }
        )

    @router.get("/metrics", summary="Get Prometheus metrics, by camera", response_class=Response)
    def get_metrics() -> Response:
        return Response(generate_latest(registry), media_type="text/plain; version=0.0.4")

    return router


def open_router(watch: Watch) -> APIRouter:
    """These need no key, so that a probe can call them and the page can load and ask for it."""
    router, page = APIRouter(), StaticFiles(directory=Path(__file__).with_name("page"), check_dir=False)

    @router.get("/ready", summary="Check that the server answers")
    async def ready() -> Response:
        return json_response({"ready": watch.models.is_answering}, 200 if watch.models.is_answering else 503)

    @router.get(f"/{PAGE_PATH.rstrip('/')}", include_in_schema=False)
    async def to_page() -> Response:
        return RedirectResponse(PAGE_PATH)

    @router.api_route(f"/{PAGE_PATH}{{name:path}}", methods=["GET", "HEAD"], include_in_schema=False)
    async def page_file(name: str, request: Request) -> Response:
        return await page.get_response(name or "index.html", request.scope)

    return router


class _Metrics(Collector):
    """Read afresh for each request, so that a camera's series go when it does."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    def collect(self) -> Iterator[Metric]:
        watch = self._watch
        online = _gauge("camera_online", "Whether it gives frames.", "camera")
        frames = _counter("frames", "Frames, by what became of them.", "camera", "fate")
        reconnects = _counter("reconnects", "Times that it was opened again.", "camera")
        capped = _counter("capped_frames", "Frames whose answers reached a limit on objects.", "camera")
        counted = _counter(
            "counted", "Objects that crossed a line or entered a zone.", "camera", "place", "direction"
        )
        inside = _gauge("inside", "Objects that are in a zone.", "camera", "place")
        for name, camera in watch.service.cameras.items():
            online.add_metric([name], camera.health["state"] == "online")
            reconnects.add_metric([name], camera.health["reconnects"])
            capped.add_metric([name], camera.health["capped_frames"])
            for key, fate in _FATES.items():
                frames.add_metric([name, fate], camera.health[key])
            for place, counts in camera.counts().items():
                if "inside" in counts:
                    inside.add_metric([name, place], counts.pop("inside"))
                for direction, count in counts.items():
                    counted.add_metric([name, place, direction.removesuffix("ed")], count)
        backlog = _gauge("undelivered_events", "Stored events that it has yet to take.", "receiver")
        for name, courier in list(watch.couriers.items()):
            backlog.add_metric([name], courier.backlog)
        yield from (online, frames, reconnects, capped, counted, inside, backlog)
        for name, meaning, value in (
            ("server_up", "Whether the server answers.", watch.models.is_answering),
            ("history_writable", "Whether the history can be written.", DISK not in watch.problems),
        ):
            (gauge := _gauge(name, meaning)).add_metric([], value)
            yield gauge


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"boxwright_watch_{name}", meaning, labels=labels)


def _counter(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"boxwright_watch_{name}", meaning, labels=labels)
