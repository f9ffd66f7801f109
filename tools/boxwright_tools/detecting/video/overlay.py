"""What is drawn on one source's frames: objects, their trails, lines, zones and running counts."""

from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from boxwright_client import Detections
from boxwright_client.counting import Line, TrackCounter, Zone, foot
from boxwright_client.drawing import Canvas, Colour, TrackColours
from boxwright_tools.detecting.video.totals import place_lines

_TRAIL_S = 2.0
# Points closer in time than this add little but a box's trembling, and each takes time to draw.
_TRAIL_STEP_S = 0.2
_LINE: Colour = (255, 220, 0)
_ZONE: Colour = (0, 220, 255)
_ARROW = np.array([[0, 0], [1, 0], [0.7, 0.25], [1, 0], [0.7, -0.25]])  # along the line's normal, and across
_ARROW_WIDTHS = 12


class Overlay:
    def __init__(self, font: Path | None) -> None:
        self._font = font
        self._colours = TrackColours()
        self._trails: dict[int, deque[tuple[float, float, float]]] = {}  # time, x, y

    def draw(
        self, pixels: NDArray[np.uint8], found: Detections, time: float, counter: TrackCounter | None
    ) -> None:
        """In place, on RGB."""
        canvas, colours = Canvas(pixels, font=self._font), self._colours.of(found)
        self._draw_trails(canvas, found, time, colours)
        if counter and (counter.lines or counter.zones):
            _draw_places(canvas, counter)
        canvas.detections(found, colours)

    def _draw_trails(self, canvas: Canvas, found: Detections, time: float, colours: Sequence[Colour]) -> None:
        if found.track_ids is None:
            return
        self._trails = {key: trail for key, trail in self._trails.items() if trail[-1][0] > time - _TRAIL_S}
        paths, path_colours = [], []
        for track_id, box, colour in zip(
            found.track_ids.tolist(), found.boxes.tolist(), colours, strict=True
        ):
            if not track_id:
                continue
            now = (time, *foot(box))
            trail = self._trails.setdefault(track_id, deque([now]))
            while trail[0][0] <= time - _TRAIL_S:
                trail.popleft()
            paths.append([point[1:] for point in (*trail, now)])
            path_colours.append(colour)
            if time - trail[-1][0] >= _TRAIL_STEP_S:
                trail.append(now)
        canvas.lines(paths, path_colours)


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


def _draw_places(canvas: Canvas, counter: TrackCounter) -> None:
    counts = counter.summary()
    current = {
        "lines": {name: counts["lines"][name] for name in counter.lines},
        "zones": {name: counts["zones"][name] for name in counter.zones},
    }
    draw_shapes(canvas, counter.lines, counter.zones, place_lines(current, by_label=False))


def _forward_arrow(line: Line, length: float) -> NDArray[np.float64]:
    x, y = line.forward
    middle = np.reshape(line.coordinates, (2, 2)).mean(axis=0)
    return np.asarray(middle + length * _ARROW @ np.array([[x, y], [-y, x]]))
