"""Where each track's box will be, and how surely: a Kalman filter for a whole table of tracks.

A box's centre has a velocity. The centre's variances are the same in every direction, and in units of the
box's area, so that nothing depends on resolution or distance.
"""

import functools

import numpy as np

from boxwright_client.tracking import table
from boxwright_client.tracking.table import Indices, Table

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

# The log-odds that a box just where a track is expected is its own, and not a new object's: the best, and
# then the penalties.
BEST_ODDS = 13.0
_MISSED = 2.0
_UNSEEN_SECOND = 1.0

# The further rows of a prediction: the spreads of a box about it, and the odds that the last frame left.
_CENTRE_SPREAD, _SIDE_SPREAD, _EARLIER_ODDS = range(table.ROWS, table.ROWS + 3)
_SPREADS = slice(_CENTRE_SPREAD, _SIDE_SPREAD + 1)
_LEAST_VOLUME = _FREEDOM * _CENTRE_NOISE * _FREEDOM * _SIDE_NOISE

_PAIR_SUMS = np.array([[1.0, 1, 0, 0], [0, 0, 1, 1]])
# The filter has three gains, for the centre, the sides and the velocity. These spread values over them.
_ERRORS_BY_MEAN = np.array([table.X, table.Y, table.LOG_WIDTH, table.LOG_HEIGHT, table.X, table.Y])
_VARIANCES_BY_GAIN = np.array([table.CENTRE_VARIANCE, table.SIDE_VARIANCE, table.CENTRE_VARIANCE])
_NOISES = np.array([[_CENTRE_NOISE], [_SIDE_NOISE], [_CENTRE_NOISE]])
# A box whose sides change is partly hidden, and that moves its centre by half as much.
_HIDING_NOISES = np.array([[0, 0, 0.25, 0.25], [0, 0, 0, 0], [0, 0, 0.25, 0.25]])
_SWERVES = np.array([1, 1, 0, 0]) / _SWERVE
# The rows from the velocity to its variance, for an object that is taken to be where it stood.
_AT_REST = np.array([[0], [0], [3 * _CENTRE_NOISE], [_SIDE_NOISE], [0], [_ACCELERATION]])


def first_motion(across: float, down: float, frame_seconds: float) -> tuple[float, ...]:
    """The rows from the velocity to its variance, for a new object."""
    return across, down, _CENTRE_NOISE, _SIDE_NOISE, 0.0, max(_FIRST_SPEED, _FIRST_STEP / frame_seconds**2)


def shift(across: float, down: float, seconds: float) -> tuple[float, ...]:
    """What to add to the means of a camera's tracks, when it has moved by so much in these seconds."""
    rate = _SHIFT_RECURS / max(seconds, _SHIFT_SECONDS)
    return across, down, 0.0, 0.0, across * rate, down * rate


def is_jolt(across: float, down: float, areas: Table) -> bool:
    """Whether such a shift may change a track's match."""
    return bool(across * across + down * down > areas.item(areas.argmin()) * (_CENTRE_NOISE / 4))


def halt(tracks: Table, which: Indices) -> None:
    """Puts these tracks back on their spots, at rest."""
    tracks[table.BOX, which] = tracks[table.SPOT, which]
    tracks[table.MOTION, which] = _AT_REST


def moved_on(tracks: Table, seconds: float, watched_s: float) -> Table:
    """A new table for `Prediction`. It takes every track to be missed, until it is told otherwise."""
    moved: Table = _transition(seconds, watched_s).dot(tracks)
    return moved


class Prediction:
    """Compares tracks that have `moved_on` with one frame's boxes."""

    def __init__(self, moved: Table) -> None:
        self._boxes, self._spreads = moved[table.BOX], moved[_SPREADS]
        centre = moved[_CENTRE_SPREAD]
        # The odds fall by the log of the volume where a track's box may be.
        self.odds: Table = moved[_EARLIER_ODDS] - np.log(centre * moved[_SIDE_SPREAD])
        centre *= moved[table.AREA]
        # A box that is further than this from a track's centre, in pixels, costs more than nothing.
        self.reach: Table = np.sqrt(np.exp(self.odds * (1 / _STEEPNESS)) * centre)

    def costs(self, which: Indices, boxes: Table) -> Table:
        """For pairs of tracks and boxes, the log-odds against their belonging together."""
        errors = boxes - self._boxes.take(which, 1)
        distances = _PAIR_SUMS.dot(errors * errors) / self._spreads.take(which, 1)
        costs: Table = np.log1p(distances[0] + distances[1]) * _STEEPNESS - self.odds[which]
        return costs


def correct(tracks: Table, which: Indices, boxes: Table) -> None:
    """Brings these tracks nearer to their boxes."""
    state = tracks[: table.SPEED_VARIANCE + 1]
    seen = state.take(which, 1)
    errors = boxes - seen[table.BOX]
    squared = errors * errors
    noises = _HIDING_NOISES.dot(squared) + _NOISES
    centre, covariance, speed = (
        seen[table.CENTRE_VARIANCE],
        seen[table.COVARIANCE],
        seen[table.SPEED_VARIANCE],
    )
    # An error that the noise does not explain is a change of course, which the filter is too sure to follow.
    doubt = _SWERVES.dot(squared) / (tracks[table.AREA][which] * (centre + noises[0]))
    if doubt[doubt.argmax()] > 1:
        np.maximum(doubt, 1.0, out=doubt)
        centre *= doubt
        seen[table.COVARIANCE :] *= doubt
    variances, means = seen[table.CENTRE_VARIANCE : table.SPEED_VARIANCE], seen[table.MEANS]
    gains = variances / (seen.take(_VARIANCES_BY_GAIN, 0) + noises)
    means += gains.repeat(2, 0) * errors.take(_ERRORS_BY_MEAN, 0)
    speed -= covariance * gains[2]
    np.multiply(gains, noises, variances)
    state[:, which] = seen


@functools.lru_cache(maxsize=256)
def _transition(seconds: float, watched_s: float) -> Table:
    """Everything moves on linearly, so one matrix does it."""
    matrix: Table = np.dot((1.0, seconds, seconds**2, seconds**3, watched_s), _TERMS)
    return matrix.reshape(-1, table.ROWS)


def _transition_terms() -> Table:
    """The parts of a transition: the constant one, those of the seconds' powers, and the watched seconds'."""
    terms = np.zeros((5, _EARLIER_ODDS + 1, table.ROWS))
    constant, linear, square, cube, watched = terms
    np.fill_diagonal(constant[: table.ROWS], 1)
    centre, covariance, speed = table.CENTRE_VARIANCE, table.COVARIANCE, table.SPEED_VARIANCE
    linear[table.X, table.VX] = linear[table.Y, table.VY] = linear[covariance, speed] = 1
    linear[centre, covariance], square[centre, speed] = 2, 1
    linear[centre, table.ONE], linear[table.SIDE_VARIANCE, table.ONE] = _CENTRE_DRIFT, _SIDE_DRIFT
    for row, acceleration in ((table.ONE, _ACCELERATION), (table.SPEED_SQUARED, _TURNING)):
        linear[speed, row], square[covariance, row], cube[centre, row] = acceleration / np.arange(1, 4)
    terms[:, _SPREADS] = _FREEDOM * terms[:, centre : centre + 2]
    constant[_SPREADS, table.ONE] += _FREEDOM * _NOISES[:2, 0]
    constant[_EARLIER_ODDS, [table.ODDS, table.ONE]] = 1, np.log(_LEAST_VOLUME)
    watched[table.UNSEEN_S, table.ONE] = 1
    terms[:, table.ODDS] = -_UNSEEN_SECOND * terms[:, table.UNSEEN_S]
    constant[table.ODDS, table.ONE] = BEST_ODDS - _MISSED
    return terms.reshape(len(terms), -1)


_TERMS = _transition_terms()
