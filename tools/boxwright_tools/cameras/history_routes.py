"""The routes of the history: events, their snapshots and clips, and counts."""

import asyncio
import json
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

import cv2
import numpy as np
from fastapi import APIRouter, Depends, Header, HTTPException, Query, Response
from fastapi.responses import FileResponse, StreamingResponse

from boxwright_client import InvalidInputError
from boxwright_tools.cameras.camera_routes import JPEG, Width
from boxwright_tools.cameras.counts import Period, as_csv, counts_as_json, parse_time
from boxwright_tools.cameras.event_search import (
    EventFilter,
    StoredEvent,
    events_between,
    find_event,
    page_of_events,
)
from boxwright_tools.cameras.footage import as_jpeg
from boxwright_tools.cameras.settings import CLIP_MARGIN_S, EVENT_KINDS
from boxwright_tools.cameras.state_folder import StateFolder, made_at
from boxwright_tools.cameras.watch import Watch
from boxwright_tools.web.replies import JSON

Names = Annotated[list[str] | None, Query(description="Repeatable.")]
Time = Annotated[str | None, Query(description="As in 2027-03-28T09:00, today or 7d.")]

_FOOTAGE_WAIT_S = CLIP_MARGIN_S + 10
_STREAM_STEP, _STREAM_SILENCE_S = 200, 15


def _event_filter(
    camera: Names = None, event: Names = None, place: Names = None, label: Names = None
) -> EventFilter:
    kinds = {kind for word in event or () for kind in word.split(",") if kind}
    if unknown := kinds - {*EVENT_KINDS}:
        raise InvalidInputError(f"event: it is one of {', '.join(EVENT_KINDS)}, and not {min(unknown)!r:.40}")
    return EventFilter(*([name for name in names or () if name] for names in (camera, kinds, place, label)))


Wanted = Annotated[EventFilter, Depends(_event_filter)]


def history_router(watch: Watch, is_stopping: Callable[[], bool]) -> APIRouter:
    router, folder, history = APIRouter(), watch.folder, watch.history

    async def event_stream(wanted: EventFilter, after: int) -> AsyncIterator[str]:
        stored, said_at = asyncio.Event(), -math.inf
        history.listeners.add(wake := partial(asyncio.get_running_loop().call_soon_threadsafe, stored.set))
        try:
            with closing(folder.connect()) as database:
                while not is_stopping():
                    stored.clear()
                    through = min(history.last_number, after + _STREAM_STEP)
                    events, after = events_between(database, wanted, after, through), through
                    if events or time.monotonic() > said_at + _STREAM_SILENCE_S:
                        said_at = time.monotonic()
                        yield "".join(f"id: {each.id}\ndata: {each.json}\n\n" for each in events) or ":\n\n"
                    with suppress(asyncio.TimeoutError):
                        await asyncio.wait_for(stored.wait(), 0.5 if after == history.last_number else 0.001)
        finally:
            history.listeners.discard(wake)

    async def footage(event_id: str, what: str, suffix: Literal[".jpg", ".mp4"]) -> Path:
        """Whoever has just been sent an event may ask before its file is there."""
        if what in json.loads(_find(folder, event_id).json):
            path = folder.media_file(event_id, suffix)
            while (
                not (path.exists() or is_stopping())
                and 0 <= time.time() - made_at(event_id) < _FOOTAGE_WAIT_S
            ):
                await asyncio.sleep(0.05)
            if path.exists():
                return path
        raise HTTPException(404, f"this event has no {what}")

    @router.get("/events", summary="List events, the newest first")
    def list_events(
        wanted: Wanted,
        text: Annotated[
            str, Query(max_length=200, description="Part of a stage's answer, or of a reason.")
        ] = "",
        since: Time = None,
        until: Time = None,
        limit: Annotated[int, Query(ge=1, le=1000)] = 50,
        before: Annotated[str | None, Query(description="The `next` of the page before.")] = None,
    ) -> Response:
        span = parse_time(since) if since else -math.inf, parse_time(until) if until else math.inf
        with closing(folder.connect()) as database:
            events, following = page_of_events(database, wanted, limit, *span, text, before)
        listed = ",".join(event.json for event in events)
        return Response(f'{{"events":[{listed}],"next":{json.dumps(following)}}}\n', media_type=JSON)

    @router.get("/events/stream", summary="Follow new events, as server-sent events", response_class=Response)
    async def stream_events(
        wanted: Wanted, last_event_id: Annotated[str | None, Header()] = None
    ) -> Response:
        with closing(folder.connect()) as database:
            last = find_event(database, last_event_id or "")
        stream = event_stream(wanted, last.number if last else history.last_number)
        return StreamingResponse(stream, headers={"X-Accel-Buffering": "no"}, media_type="text/event-stream")

    @router.get("/events/{event_id}", summary="Get one event")
    def get_event(event_id: str) -> Response:
        return Response(_find(folder, event_id).json + "\n", media_type=JSON)

    @router.get("/events/{event_id}/snapshot.jpg", summary="Get an event's snapshot", response_class=Response)
    async def get_snapshot(event_id: str, width: Width = None) -> Response:
        path = await footage(event_id, "snapshot", ".jpg")
        return Response(await asyncio.to_thread(_shrunk, path, width), media_type=JPEG)

    @router.get("/events/{event_id}/clip.mp4", summary="Get an event's clip", response_class=Response)
    async def get_clip(event_id: str) -> Response:
        return FileResponse(await footage(event_id, "clip", ".mp4"), media_type="video/mp4")

    @router.get("/counts", summary="Get counts by the hour or day, with the seconds that were watched")
    def get_counts(
        by: Period = "hour",
        since: Time = None,
        until: Time = None,
        camera: Names = None,
        zone: Annotated[str | None, Query(description="A time zone, as in Europe/Oslo.")] = None,
        format: Literal["json", "csv"] = "json",
    ) -> Response:
        local = _time_zone(zone) if zone else None
        span = [parse_time(each, local) if each else None for each in (since, until)]
        with closing(folder.connect()) as database:
            listed = counts_as_json(database, by, span[0], span[1], [*filter(None, camera or ())], local)
        if format == "csv":
            return Response(as_csv(json.loads(listed)), media_type="text/csv")
        return Response(listed, media_type=JSON)

    return router


def _find(folder: StateFolder, event_id: str) -> StoredEvent:
    with closing(folder.connect()) as database:
        if event := find_event(database, event_id):
            return event
    raise HTTPException(404, f"there is no event {event_id!r:.60}")


def _shrunk(path: Path, width: int | None) -> bytes:
    jpeg = path.read_bytes()
    if not width or (pixels := cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)) is None:
        return jpeg
    return as_jpeg(np.asarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), np.uint8), width)


def _time_zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise InvalidInputError(f"zone: {name!r:.60} is not a time zone, such as Europe/Oslo") from None
