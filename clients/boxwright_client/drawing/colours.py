"""Each object's colour: its track's, or else a shade of its class's that its neighbours do not have."""

import colorsys
import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import numpy as np

from boxwright_client.detections import Detections
from boxwright_client.drawing.label_placement import touching

Colour = tuple[int, int, int]  # red, green, blue
ToChannels = Callable[[Colour], Colour]  # a colour's values in a picture's own channels

BLACK, WHITE = (0, 0, 0), (255, 255, 255)
_NO_TRACK_YET = (190, 190, 190)
# Stepping the hue by the golden ratio keeps consecutive classes or tracks far apart in colour.
_HUE_STEP = 0.618034
# Each shade is a change of hue, a saturation and a value. The first is usual, and the last are for crowds.
_SHADES = (
    (0, 0.75, 255),
    (0.03, 0.25, 255),
    (-0.03, 1, 175),
    (0.09, 0.95, 245),
    (-0.1, 0.65, 255),
    (0.2, 0.8, 215),
    (-0.22, 0.7, 255),
    (0.5, 0.7, 255),
)
_DARKEST = 85
_CLEARLY_DIFFERENT = 75  # as a distance in RGB
# Objects are neighbours across a gap of this share of one's shorter side.
_REACH = 0.25
# In a deeper pile no shade is unlike all the others, and looking for one would take minutes.
_MOST_NEIGHBOURS = 24
_MOST_REMEMBERED_TRACKS = 10_000


def object_colours(found: Detections) -> list[Colour]:
    """A colour for each object. A tracked one's depends on its id alone, so that it stays the same."""
    if found.track_ids is None:
        return _unlike_neighbours(found, found.class_ids.tolist(), {})
    return [_shades(track)[0] if track else _NO_TRACK_YET for track in found.track_ids.tolist()]


class TrackColours:
    """The colours of one video's tracks. A new track gets one unlike its neighbours', and keeps it."""

    def __init__(self) -> None:
        self._by_track: dict[int, Colour] = {}  # the longest unseen first

    def of(self, found: Detections) -> list[Colour]:
        if found.track_ids is None:
            return object_colours(found)
        tracks, known = found.track_ids.tolist(), self._by_track
        known[0] = _NO_TRACK_YET
        settled = {row: known[track] for row, track in enumerate(tracks) if track in known}
        colours = _unlike_neighbours(found, tracks, settled)
        for track, colour in zip(tracks, colours, strict=True):
            known[track] = known.pop(track, colour)
        while len(known) > _MOST_REMEMBERED_TRACKS:
            del known[next(iter(known))]
        return colours


def ink_for(background: Colour) -> Colour:
    return BLACK if _brightness(background) > 120 else WHITE


def _brightness(colour: Sequence[float]) -> float:
    red, green, blue = colour
    return 0.299 * red + 0.587 * green + 0.114 * blue


def _unlike_neighbours(found: Detections, families: list[int], settled: Mapping[int, Colour]) -> list[Colour]:
    colours, boxes = dict(settled), np.nan_to_num(found.boxes).astype(float)
    edges = np.ascontiguousarray(boxes.T)
    reach = _REACH * (boxes[:, 2:] - boxes[:, :2]).min(axis=1, keepdims=True)
    surroundings = (boxes + reach * (-1, -1, 1, 1)).tolist()
    is_coloured = np.zeros(len(found), bool)
    is_coloured[list(settled)] = True
    # From the left, since that order changes less from frame to frame than the scores' does.
    for row in np.argsort(edges[0], kind="stable").tolist():
        if row not in colours:
            near = touching(edges, surroundings[row])
            taken = {colours[other] for other in near[is_coloured[near]][:_MOST_NEIGHBOURS].tolist()}
            is_coloured[row] = True
            colours[row] = _first_unlike(families[row], frozenset(taken))
    return [colours[row] for row in range(len(found))]


@lru_cache(4096)
def _first_unlike(family: int, taken: frozenset[Colour]) -> Colour:
    def difference(shade: Colour) -> float:
        return min([_CLEARLY_DIFFERENT, *(math.dist(shade, other) for other in taken)])

    return max(_shades(family), key=difference)


@lru_cache(1024)
def _shades(family: int) -> list[Colour]:
    hue = 0.08 + family * _HUE_STEP
    exact = (colorsys.hsv_to_rgb((hue + turn) % 1, saturation, value) for turn, saturation, value in _SHADES)
    return [_bright_enough(shade) for shade in exact]


def _bright_enough(colour: Sequence[float]) -> Colour:
    """Deep blues get some white, or their outlines would be lost in shadow."""
    whiteness = max(0, 1 - (255 - _DARKEST) / max(1, 255 - _brightness(colour)))
    red, green, blue = (round(value + (255 - value) * whiteness) for value in colour)
    return red, green, blue
