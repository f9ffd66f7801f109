"""What is drawn on one source's frames: objects, their trails, lines, zones and running counts."""

from bisect import bisect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright_client import Detections
from boxwright_client.counting import Line, TrackCounter, Zone, foot
from boxwright_client.drawing import Canvas, Colour, TrackColours
from boxwright_client.drawing.colours import ToChannels
from boxwright_client.drawing.shapes import Point
from boxwright_client.pixel_values import Pixels
from boxwright_tools.detecting.video.totals import place_lines

_TRAIL_S = 2.0
# Points closer in time than this add little but a box's trembling, and each takes time to draw.
_TRAIL_STEP_S = 0.2
_LINE: Colour = (255, 220, 0)
_ZONE: Colour = (0, 220, 255)
_ARROW = np.array([[0, 0], [1, 0], [0.7, 0.25], [1, 0], [0.7, -0.25]])  # along the line's normal, and across
_ARROW_WIDTHS = 12


class _Trail(NamedTuple):
    times: tuple[float, ...]
    points: tuple[Point, ...]


class FrameMarks(NamedTuple):
    """All that one frame shows. Later frames do not change it, so it can be drawn elsewhere and later."""

    found: Detections
    colours: Sequence[Colour]
    trails: Sequence[Sequence[Point]]  # for each object, up to where it is. Empty if it has no track
    font: Path | None
    lines: Mapping[str, Line]
    zones: Mapping[str, Zone]
    panel: Sequence[str]

    def draw(self, pixels: Pixels, to_channels: ToChannels | None = None) -> None:
        canvas = Canvas(pixels, font=self.font, to_channels=to_channels)
        canvas.lines(self.trails, self.colours)
        draw_shapes(canvas, self.lines, self.zones, self.panel)
        canvas.detections(self.found, self.colours)


class Overlay:
    """Give it a source's frames in order."""

    def __init__(self, font: Path | None) -> None:
        self._font = font
        self._colours = TrackColours()
        self._trails: dict[int, _Trail] = {}

    def marks(self, found: Detections, time: float, counter: TrackCounter | None) -> FrameMarks:
        lines, zones = (dict(counter.lines), dict(counter.zones)) if counter else ({}, {})
        panel = _counts(counter) if counter and (lines or zones) else ()
        colours, trails = self._colours.of(found), self._extend_trails(found, time)
        return FrameMarks(found, colours, trails, self._font, lines, zones, panel)

    def _extend_trails(self, found: Detections, time: float) -> list[Sequence[Point]]:
        if found.track_ids is None:
            return [()] * len(found)
        oldest = time - _TRAIL_S
        trails = self._trails = {
            key: trail for key, trail in self._trails.items() if trail.times[-1] > oldest
        }
        paths: list[Sequence[Point]] = []
        for track_id, box in zip(found.track_ids.tolist(), found.boxes.tolist(), strict=True):
            if not track_id:
                paths.append(())
                continue
            times, points = trails.get(track_id, ((), ()))
            start = bisect(times, oldest)
            paths.append(path := (*points[start:], foot(box)))
            if not times or time - times[-1] >= _TRAIL_STEP_S:
                trails[track_id] = _Trail((*times[start:], time), path)
        return paths


def draw_shapes(
    canvas: Canvas, lines: Mapping[str, Line], zones: Mapping[str, Zone], panel: Sequence[str] = ()
) -> None:
    for zone in zones.values():
        canvas.line(zone.coordinates, _ZONE, closed=True)
    for line in lines.values():
        canvas.line(line.coordinates, _LINE)
        canvas.line(_forward_arrow(line, _ARROW_WIDTHS * canvas.line_width), _LINE)
    canvas.panel(panel)
    for shapes, colour in ((lines, _LINE), (zones, _ZONE)):
        for name, shape in shapes.items():
            canvas.label(name, (shape.coordinates[0], shape.coordinates[1]), colour)


def _counts(counter: TrackCounter) -> list[str]:
    counts = counter.summary()
    current = {
        "lines": {name: counts["lines"][name] for name in counter.lines},
        "zones": {name: counts["zones"][name] for name in counter.zones},
    }
    return place_lines(current, by_label=False)


def _forward_arrow(line: Line, length: float) -> NDArray[np.float64]:
    x, y = line.forward
    middle = np.reshape(line.coordinates, (2, 2)).mean(axis=0)
    return np.asarray(middle + length * _ARROW @ np.array([[x, y], [-y, x]]))
