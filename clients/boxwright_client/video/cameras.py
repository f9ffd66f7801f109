"""A camera's own settings, those that a run's cameras share, and the plan that follows from both."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from boxwright_client.class_filter import class_ids, parse_classes
from boxwright_client.contract import WHOLE_PICTURE_TASKS, ParameterKeywords
from boxwright_client.counting import Line, Places, Zone
from boxwright_client.errors import InvalidInputError
from boxwright_client.tracking import TrackingThresholds
from boxwright_client.transport import Query
from boxwright_client.video.sources import Location, Source, name_sources, parse_source
from boxwright_client.video.updates import StreamSettings
from boxwright_client.wire import ModelDescription, make_query

if TYPE_CHECKING:
    from typing_extensions import Unpack

Shape = TypeVar("Shape", Line, Zone)


@dataclass(init=False)
class Camera:
    """A source of video with settings of its own. Those that are left out are the run's.

    `size` is the width and height of the picture that `lines`, `zones` and `ignore` were drawn on. By default
    it is that of the first frame. `parameters` are a request's, such as `classes`.
    """

    source: Source
    places: Places
    model: str | None
    max_fps: float | None
    parameters: dict[str, Any]

    def __init__(
        self,
        url: Location,
        *,
        lines: Mapping[str, Line | Iterable[float]] | None = None,
        zones: Mapping[str, Zone | Iterable[float]] | None = None,
        ignore: Mapping[str, Zone | Iterable[float]] | None = None,
        size: tuple[int, int] | None = None,
        model: str | None = None,
        max_fps: float | None = None,
        ca: str | PathLike[str] | None = None,
        insecure: bool = False,
        **parameters: "Unpack[ParameterKeywords]",
    ) -> None:
        self.source = parse_source(url, ca=ca, insecure=insecure)
        self.places = Places(_shapes(lines, Line), _shapes(zones, Zone), _shapes(ignore, Zone), size)
        self.model, self.max_fps = model, checked_rate(max_fps)
        make_query("", parameters, masks=False)  # a wrong one raises here, where the caller can tell which
        self.parameters = {name: value for name, value in parameters.items() if value is not None}


Cameras = Location | Camera | Iterable[Location | Camera] | Mapping[str, Location | Camera]


class CameraPlan(NamedTuple):
    """All that is needed to work on a camera, without asking the server anything first."""

    source: Source
    stream: StreamSettings
    places: Places
    thresholds: TrackingThresholds | None  # None if it is not tracked
    appearances: bool


@dataclass(frozen=True)
class CameraDefaults:
    query: Query
    max_fps: float | None = None
    lines: Mapping[str, Line] = field(default_factory=dict)
    zones: Mapping[str, Zone] = field(default_factory=dict)
    track: bool = False  # even a camera with no line or zone
    appearances: bool = False  # whether `appear` and `leave` events are wanted
    pixels: bool = False
    keeps_yuv: bool = False
    waits: bool = True  # for a camera that has never opened

    def model_of(self, camera: Camera) -> str:
        return camera.model or self.query.model

    def plan(self, camera: Camera, model: ModelDescription) -> CameraPlan:
        """Raises if the camera's settings do not suit its model."""
        keywords = self.query.parameters.to_wire() | camera.parameters
        query = make_query(self.model_of(camera), keywords, self.query.masks)
        asked, own = model.with_own_defaults(query.parameters), camera.places
        model = model.for_request(asked)
        places = replace(own, lines={**self.lines, **own.lines}, zones={**self.zones, **own.zones})
        _check_labels(None if model.prompting else asked.classes, places, model)
        thresholds = None
        if self.track or places.lines or places.zones:
            if model.task in WHOLE_PICTURE_TASKS:
                raise InvalidInputError(
                    f"{model.name} is a classifier: it finds no objects to track or count"
                )
            thresholds = TrackingThresholds(
                asked.score_threshold, asked.classes, model.labels, model.least_score
            )
            lowered = asked._replace(score_threshold=thresholds.score_threshold, classes=thresholds.classes)
            query = query._replace(parameters=lowered)
        stream = StreamSettings(
            query, camera.max_fps or self.max_fps, self.pixels, waits=self.waits, keeps_yuv=self.keeps_yuv
        )
        return CameraPlan(camera.source, stream, places, thresholds, self.appearances)


def as_camera(source: Location | Camera) -> Camera:
    return source if isinstance(source, Camera) else Camera(source)


def name_cameras(sources: Cameras) -> dict[str, Camera]:
    if isinstance(sources, Mapping):
        return {name: as_camera(source) for name, source in sources.items()}
    listed: Any = (
        [sources] if isinstance(sources, str | bytes) or not isinstance(sources, Iterable) else sources
    )
    cameras = list(map(as_camera, listed))
    return dict(zip(name_sources([camera.source for camera in cameras]), cameras, strict=True))


def checked_rate(max_fps: float | None) -> float | None:
    if max_fps is not None and not 0 < max_fps < math.inf:
        raise InvalidInputError(f"max_fps must be above 0, not {max_fps}")
    return max_fps and float(max_fps)


def _shapes(given: Mapping[str, Any] | None, kind: type[Shape]) -> dict[str, Shape]:
    return {name: each if isinstance(each, kind) else kind(each) for name, each in (given or {}).items()}


def _check_labels(classes: str | None, places: Places, model: ModelDescription) -> None:
    """A line or zone would silently count none of a label that the server is not asked for."""
    detected = model.labels if classes is None else class_ids(parse_classes(classes), model.labels)
    for shapes in (places.lines, places.zones, places.ignore):
        for name, shape in shapes.items():
            for label in class_ids(shape.classes or (), model.labels):
                if label not in detected:
                    raise InvalidInputError(f"{name} is for {label!r}, so add that to the camera's classes")
