"""How boxes and tracks are held.

At one camera's sizes a NumPy call costs more than its arithmetic. So tracks are the columns of a table, and
many cameras' tables are worked on side by side. Boxes are columns too: a centre, and the sides' logarithms.
"""

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.float64]
Indices = NDArray[np.intp]
Flags = NDArray[np.bool_]

# The rows of a table of tracks. The first four are also those of a table of boxes.
X, Y, LOG_WIDTH, LOG_HEIGHT, VX, VY = range(6)
CENTRE_VARIANCE, SIDE_VARIANCE, COVARIANCE, SPEED_VARIANCE = range(6, 10)
CENTRE, SIDES, VELOCITY = slice(0, 2), slice(2, 4), slice(4, 6)
BOX, MEANS, MOTION = slice(0, 4), slice(0, 6), slice(4, 10)
ID = 10  # 0 until it is confirmed
CLASS = 11
DOUBT = 12  # the chance that all its boxes were false
ODDS = 13  # the log-odds that a box just where it is expected is its own, and not a new object's
UNSEEN_S, PATIENCE_S = 14, 15
STILL_S = 16
SPOT = slice(17, 21)  # the box in which it has stood for that long
AREA, SPEED_SQUARED = 21, 22  # see `summarise`
ONE = 23  # so that a matrix can add constants
ROWS = 24

# Boxes of a few pixels tremble by more than their size suggests.
_SIDE_MARGIN = 4.0
_FROM_CORNERS = np.array([[0.5, 0, 0.5, 0], [0, 0.5, 0, 0.5], [-1, 0, 1, 0], [0, -1, 0, 1]])


def measure(corners: NDArray[np.float32]) -> Table:
    """[4,N] boxes, from [N,4] corners."""
    boxes: Table = _FROM_CORNERS.dot(corners.T)
    sides = boxes[SIDES]
    np.log(np.abs(sides) + _SIDE_MARGIN, sides)
    return boxes


def corners(boxes: Table) -> Table:
    """The reverse of `measure`."""
    halves = (np.exp(boxes[SIDES]) - _SIDE_MARGIN) / 2
    edges: Table = np.concatenate([boxes[CENTRE] - halves, boxes[CENTRE] + halves])
    return edges.T


def summarise(tracks: Table) -> None:
    """Sets the rows that follow from the others. A speed is in the track's own sizes a second."""
    across, down = tracks[VX], tracks[VY]
    areas = np.exp(tracks[LOG_WIDTH] + tracks[LOG_HEIGHT], tracks[AREA])
    np.divide(across * across + down * down, areas, tracks[SPEED_SQUARED])


def scale(tracks: Table, across: float, down: float) -> None:
    """Moves the tracks to a picture of another size."""
    factors = np.array([[across], [down]])
    tracks[VELOCITY] *= factors
    for boxes in (tracks[BOX], tracks[SPOT]):
        boxes[CENTRE] *= factors
        boxes[SIDES] = np.log(np.abs(np.exp(boxes[SIDES]) - _SIDE_MARGIN) * factors + _SIDE_MARGIN)
    summarise(tracks)


def shares(first: Table, second: Table) -> tuple[Table, Table]:
    """For pairs of boxes: the share of the first that lies in the second, and the other way round."""
    ours, theirs = np.exp(first[SIDES]), np.exp(second[SIDES])
    sides = (ours + theirs) * 0.5 - np.abs(first[CENTRE] - second[CENTRE])
    sides = np.maximum(np.minimum(sides, np.minimum(ours, theirs)), 0.0)
    ours, theirs = sides / ours, sides / theirs
    return ours[0] * ours[1], theirs[0] * theirs[1]
