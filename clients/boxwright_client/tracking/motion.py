"""Where each track's box will be, and how surely: a Kalman filter for all tracks at once.

A box is its centre, which has a velocity, and the logarithms of its sides. The centre's variances are the
same in every direction, and in units of the box's area, so that nothing depends on resolution or distance.
At these sizes a NumPy call costs more than its arithmetic, so the tracks are the columns of one table.
"""

import functools
import statistics

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.float64]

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
# The squared error, in variances, beyond which an object is taken to have changed course.
_SWERVE = 3.0**2
# The part of a camera's sudden shift that will recur, and the shortest time that it is spread over.
_SHIFT_RECURS = 0.5
_SHIFT_SECONDS = 0.1
# Boxes of a few pixels tremble by more than their size suggests.
_SIDE_MARGIN = 4.0

# The table's rows.
_X, _Y, _LOG_WIDTH, _LOG_HEIGHT, _VX, _VY = range(6)
_CENTRE_VARIANCE, _SIDE_VARIANCE, _COVARIANCE, _SPEED_VARIANCE, _SPEED_SQUARED, _ONE = range(6, 12)
_CENTRE, _SIDES, _VELOCITY = slice(0, 2), slice(2, 4), slice(4, 6)
_BOX, _BOX_VARIANCES = slice(0, 4), slice(6, 8)
_NOISES = np.array([[_CENTRE_NOISE], [_SIDE_NOISE]])
_FROM_CORNERS = np.array([[0.5, 0, 0.5, 0], [0, 0.5, 0, 0.5], [-1, 0, 1, 0], [0, -1, 0, 1]])
_PAIR_SUMS = np.array([[1.0, 1, 0, 0], [0, 0, 1, 1]])


def measure(corners: NDArray[np.float32]) -> Table:
    """[4,N] boxes in the filter's terms, from [N,4] corners."""
    boxes: Table = _FROM_CORNERS.dot(corners.T)
    boxes[_SIDES] = np.log(np.abs(boxes[_SIDES]) + _SIDE_MARGIN)
    return boxes


class Motion:
    def __init__(self) -> None:
        self._table = np.empty((_ONE + 1, 0))
        self._areas = np.empty(0)
        self._spreads = np.empty((2, 0))  # the variances of a box's centre and sides about the prediction

    def add(self, boxes: Table, peers: NDArray[np.intp] | None, frame_seconds: float) -> None:
        """New objects are expected to move as the tracks in `peers` do, since the camera moves them all."""
        new = np.zeros((_ONE + 1, boxes.shape[1]))
        new[_BOX], new[_BOX_VARIANCES], new[_ONE] = boxes, _NOISES, 1
        new[_SPEED_VARIANCE] = max(_FIRST_SPEED, _FIRST_STEP / frame_seconds**2)
        if peers is not None:
            new[_VELOCITY] = [[statistics.median(row)] for row in self._table[_VELOCITY, peers].tolist()]
        self._table = np.concatenate([self._table, new], axis=1)

    def keep(self, tracks: NDArray[np.bool_]) -> None:
        self._table = self._table.compress(tracks, axis=1)

    def speeds(self) -> Table:
        """Each track's speed, in its own sizes a second."""
        speeds: Table = np.sqrt(self._table[_SPEED_SQUARED])
        return speeds

    def predict(self, seconds: float) -> Table:
        """Moves every track on. Gives how uncertain each is: the log of the volume where its box may be."""
        table = self._table
        self._areas = np.exp(table[_LOG_WIDTH] + table[_LOG_HEIGHT])
        table[_SPEED_SQUARED] = np.hypot(table[_VX], table[_VY]) ** 2 / self._areas
        self._table = table = _transition(round(seconds, 6)).dot(table)
        self._spreads = spreads = table[_BOX_VARIANCES] + _NOISES
        vagueness: Table = np.log(spreads[0] * spreads[1] * (1 / (_CENTRE_NOISE * _SIDE_NOISE)))
        return vagueness

    def likely_pairs(self, boxes: Table, odds: Table) -> tuple[NDArray[np.intp], NDArray[np.intp], Table]:
        """The boxes and tracks whose surprise is less than the track's `odds`, and the difference.

        Surprise is how far a box's log-likelihood is below that of the prediction.
        """
        weights = (1 / _FREEDOM) / self._spreads
        weights[0] /= self._areas
        # Sums of weighted squared differences, multiplied out so that no [4, tracks, boxes] array is made.
        predicted = self._table[_BOX]
        weighted = weights.repeat(2, axis=0) * predicted
        ours = np.concatenate([weights, weighted, weighted * predicted])
        theirs = np.empty((10, boxes.shape[1]))
        theirs[:2], theirs[2:6], theirs[6:] = _PAIR_SUMS.dot(boxes * boxes), boxes * -2.0, 1.0
        distances, steepness = theirs.T.dot(ours), (_FREEDOM + 4) / 2
        (places,) = (distances < np.expm1(odds / steepness)).ravel().nonzero()
        rows, tracks = np.divmod(places, len(odds))
        return rows, tracks, np.log1p(distances.ravel()[places]) * steepness - odds[tracks]

    def follow_camera(self, tracks: NDArray[np.intp], boxes: Table, seconds: float) -> bool:
        """Shifts every track by the error that these matches share. True if that may change the matches."""
        table, count = self._table, len(tracks)
        errors = boxes[_CENTRE] - table[_CENTRE].take(tracks, axis=1)
        # With few matches, more of the shift is the objects' own motion, so less of it is applied.
        x, y = (statistics.median(row) * count / (count + 4) for row in errors.tolist())
        rate = _SHIFT_RECURS / max(seconds, _SHIFT_SECONDS)
        table[: _VY + 1] += np.array([x, y, 0, 0, x * rate, y * rate])[:, None]
        return bool(x * x + y * y > _CENTRE_NOISE / 4 * min(self._areas.tolist()))

    def correct(self, tracks: NDArray[np.intp], boxes: Table) -> None:
        table = self._table.take(tracks, axis=1)
        errors = boxes - table[_BOX]
        squared = _PAIR_SUMS.dot(errors * errors)
        centre, side = table[_CENTRE_VARIANCE], table[_SIDE_VARIANCE]
        # A box whose sides change is partly hidden, and that moves its centre by half as much.
        noise = squared[1] * 0.25 + _CENTRE_NOISE
        # An error that this does not explain is a change of course, which the filter is too sure to follow.
        doubt = np.maximum(squared[0] / (self._areas.take(tracks) * (centre + noise) * _SWERVE), 1.0)
        centre *= doubt
        table[_COVARIANCE:_SPEED_SQUARED] *= doubt
        spread = centre + noise
        centre_gain, speed_gain = centre / spread, table[_COVARIANCE] / spread
        side_gain = side / (side + _SIDE_NOISE)
        table[_CENTRE] += errors[_CENTRE] * centre_gain
        table[_SIDES] += errors[_SIDES] * side_gain
        table[_VELOCITY] += errors[_CENTRE] * speed_gain
        table[_SPEED_VARIANCE] -= table[_COVARIANCE] * speed_gain
        table[_COVARIANCE] = speed_gain * noise
        table[_CENTRE_VARIANCE] = centre_gain * noise
        table[_SIDE_VARIANCE] = side_gain * _SIDE_NOISE
        self._table[:, tracks] = table


@functools.lru_cache(maxsize=256)
def _transition(seconds: float) -> Table:
    """The matrix that moves the table on in time. Means and variances both change linearly."""
    matrix = np.eye(_ONE + 1)
    matrix[_X, _VX] = matrix[_Y, _VY] = matrix[_COVARIANCE, _SPEED_VARIANCE] = seconds
    matrix[_CENTRE_VARIANCE, [_COVARIANCE, _SPEED_VARIANCE]] = 2 * seconds, seconds**2
    matrix[[_CENTRE_VARIANCE, _COVARIANCE, _SPEED_VARIANCE], _SPEED_SQUARED:] = np.outer(
        [seconds**3 / 3, seconds**2 / 2, seconds], [_TURNING, _ACCELERATION]
    )
    matrix[_BOX_VARIANCES, _ONE] += _CENTRE_DRIFT * seconds, _SIDE_DRIFT * seconds
    return matrix
