"""Objects that stand still, such as parked cars.

A track that goes unseen is sought ever more widely, and is soon hopeless. One that had stood still is most
likely covered, so it is then sought where it stood, and for longer.
"""

import numpy as np

from boxwright_client.tracking import motion, table
from boxwright_client.tracking.patience import patience_s
from boxwright_client.tracking.table import Flags, Indices, Table

# How often a camera's tracks are compared with their spots.
CHECK_S = 0.25
# After standing for this long, a box of any part of an object is still that object.
PARKED_S = 5.0

STILL_S = 1.0
_SAME_SPOT = 0.6  # an IoU
_STILL_SPEED = 0.1  # sizes a second
# For this long, an unseen object may as well have moved off.
_SOUGHT_S = 1.5
_COVERED_ODDS = 7.0


def note_places(tracks: Table, which: Indices, boxes: Table, seconds: Table) -> None:
    """Compares these tracks' boxes with their spots, `seconds` after the last time."""
    spots, still_s = tracks[table.SPOT].take(which, axis=1), tracks[table.STILL_S][which]
    ours, theirs = table.shares(boxes, spots)
    is_same = ours * theirs > _SAME_SPOT * (ours + theirs - ours * theirs)
    # As something passes in front of a parked object, its box shrinks, or swells to take in both.
    stays = is_same | ((still_s >= PARKED_S) & (np.maximum(ours, theirs) > _SAME_SPOT))
    added_s = seconds * is_same
    still_s = (still_s + added_s) * stays
    # The spot is the mean of the boxes that were seen there.
    tracks[table.SPOT, which] = np.where(
        stays, spots + (boxes - spots) * (added_s / (still_s + CHECK_S)), boxes
    )
    tracks[table.STILL_S][which], tracks[table.PATIENCE_S][which] = still_s, patience_s(still_s)


def hold_covered(tracks: Table, has_stood: Flags) -> None:
    (covered,) = ((tracks[table.UNSEEN_S] > _SOUGHT_S) & has_stood).nonzero()
    if len(covered):
        motion.halt(tracks, covered)
        tracks[table.ODDS][covered] = _COVERED_ODDS


def are_still(tracks: Table) -> Flags:
    return np.asarray((tracks[table.SPEED_SQUARED] < _STILL_SPEED**2) | (tracks[table.STILL_S] >= PARKED_S))
