"""Where each track's box will be, and how surely: a Kalman filter for a whole table of tracks.

A box's centre has a velocity. The centre's variances are the same in every direction, and in units of the
box's area, so that nothing depends on resolution or distance.
"""

import numpy as np

from boxwright_client.tracking import table
from boxwright_client.tracking.table import Flags, Indices, Table

# These are all variances. The first two are a detector's error.
_CENTRE_NOISE = 0.045**2
_SIDE_NOISE = 0.07**2
# How much more uncertain a track becomes in a second.
_CENTRE_DRIFT = 0.07**2
_SIDE_DRIFT = 0.1**2
_ACCELERATION = 0.25**2
# The acceleration that each unit of squared speed adds, since an object at rest tends to stay there.
_TURNING = 0.1
# The speed of an object that was seen once, in sizes a second or in sizes a frame, whichever is more.
_FIRST_SPEED = 2.0**2
_FIRST_STEP = 0.2**2
# A detector's errors have long tails, so they follow Student's distribution with these degrees of freedom.
_FREEDOM = 4
_STEEPNESS = (_FREEDOM + 4) / 2
# The squared error, in variances, beyond which an object is taken to have changed course.
_SWERVE = 3.0**2
# The part of a camera's sudden shift that will recur, and the shortest time that it is spread over.
_SHIFT_RECURS = 0.5
_SHIFT_SECONDS = 0.1

_NOISES = np.array([[_CENTRE_NOISE], [_SIDE_NOISE]])
_PAIR_SUMS = np.array([[1.0, 1, 0, 0], [0, 0, 1, 1]])
# The rows from the velocity to its variance, for an object that is taken to be where it stood.
_AT_REST = np.array([[0], [0], [3 * _CENTRE_NOISE], [_SIDE_NOISE], [0], [_ACCELERATION]])


def start(boxes: Table, velocities: Table, frame_seconds: Table) -> Table:
    """A table of new tracks."""
    new = np.zeros((table.ROWS, boxes.shape[1]))
    new[table.BOX], new[table.VELOCITY], new[table.BOX_VARIANCES] = boxes, velocities, _NOISES
    new[table.SPEED_VARIANCE] = np.maximum(_FIRST_SPEED, _FIRST_STEP / frame_seconds**2)
    return new


def halt(tracks: Table, which: Indices) -> None:
    """Puts these tracks back on their spots, at rest."""
    tracks[table.BOX, which] = tracks[table.SPOT, which]
    tracks[table.VX : table.SPEED_VARIANCE + 1, which] = _AT_REST


def speeds(tracks: Table) -> Table:
    """In each track's own sizes a second."""
    sizes = np.exp(tracks[table.SIDES].mean(axis=0))
    return np.asarray(np.hypot(*tracks[table.VELOCITY]) / sizes)


class Prediction:
    """Moves a table of tracks on, each by its own `seconds`, and then corrects it by one frame's boxes."""

    def __init__(self, tracks: Table, seconds: Table) -> None:
        self._tracks = tracks
        self._areas = areas = np.exp(tracks[table.LOG_WIDTH] + tracks[table.LOG_HEIGHT])
        velocity, covariance = tracks[table.VELOCITY], tracks[table.COVARIANCE]
        centre, side, speed = (
            tracks[table.CENTRE_VARIANCE],
            tracks[table.SIDE_VARIANCE],
            tracks[table.SPEED_VARIANCE],
        )
        squared = velocity * velocity
        added = ((squared[0] + squared[1]) * _TURNING / areas + _ACCELERATION) * seconds
        tracks[table.CENTRE] += velocity * seconds
        centre += (covariance + covariance + (speed + added * (1 / 3)) * seconds + _CENTRE_DRIFT) * seconds
        covariance += (speed + added * 0.5) * seconds
        speed += added
        side += seconds * _SIDE_DRIFT
        spreads = tracks[table.BOX_VARIANCES] + _NOISES
        # The odds fall by the log of the volume where a track's box may be.
        self.odds: Table = tracks[table.ODDS] - np.log(
            spreads[0] * spreads[1] * (1 / (_CENTRE_NOISE * _SIDE_NOISE))
        )
        spreads *= _FREEDOM
        spreads[0] *= areas
        self._spreads = spreads

    def reach(self) -> Table:
        """How many pixels from each track's centre a box can be and still cost less than nothing."""
        reach: Table = np.sqrt(np.expm1(np.maximum(self.odds, 0.0) * (1 / _STEEPNESS)) * self._spreads[0])
        return reach

    def costs(self, which: Indices, boxes: Table) -> Table:
        """For pairs of tracks and boxes, the log-odds against their belonging together."""
        errors = boxes - self._tracks[table.BOX].take(which, axis=1)
        distances = _PAIR_SUMS.dot(errors * errors) / self._spreads.take(which, axis=1)
        return np.asarray(np.log1p(distances[0] + distances[1]) * _STEEPNESS - self.odds[which])

    def follow_cameras(self, shifts: Table, seconds: Table) -> Flags:
        """Moves each track by its camera's shift. Gives those that moved enough to change their match."""
        self._tracks[table.CENTRE] += shifts
        self._tracks[table.VELOCITY] += shifts * (_SHIFT_RECURS / np.maximum(seconds, _SHIFT_SECONDS))
        squared = shifts * shifts
        return np.asarray(squared[0] + squared[1] > self._areas * (_CENTRE_NOISE / 4))

    def correct(self, which: Indices, boxes: Table) -> None:
        state = self._tracks[: table.SPEED_VARIANCE + 1]
        tracks = state.take(which, axis=1)
        errors = boxes - tracks[table.BOX]
        squared = _PAIR_SUMS.dot(errors * errors)
        centre, side = tracks[table.CENTRE_VARIANCE], tracks[table.SIDE_VARIANCE]
        # A box whose sides change is partly hidden, and that moves its centre by half as much.
        noise = squared[1] * 0.25 + _CENTRE_NOISE
        # An error that this does not explain is a change of course, which the filter is too sure to follow.
        doubt = np.maximum(squared[0] / (self._areas[which] * (centre + noise) * _SWERVE), 1.0)
        centre *= doubt
        tracks[table.COVARIANCE :] *= doubt
        spread = centre + noise
        centre_gain, speed_gain = centre / spread, tracks[table.COVARIANCE] / spread
        side_gain = side / (side + _SIDE_NOISE)
        tracks[table.CENTRE] += errors[table.CENTRE] * centre_gain
        tracks[table.SIDES] += errors[table.SIDES] * side_gain
        tracks[table.VELOCITY] += errors[table.CENTRE] * speed_gain
        tracks[table.SPEED_VARIANCE] -= tracks[table.COVARIANCE] * speed_gain
        tracks[table.COVARIANCE] = speed_gain * noise
        tracks[table.CENTRE_VARIANCE] = centre_gain * noise
        tracks[table.SIDE_VARIANCE] = side_gain * _SIDE_NOISE
        state[:, which] = tracks
