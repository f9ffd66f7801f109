"""Whether a classifier's candidates could be its probabilities."""

from collections.abc import Sequence

import numpy as np

from boxwright_tools.families.checks.fault import ReadingError
from boxwright_tools.families.checks.running import Rows


def check_class_scores(runs: Sequence[Rows]) -> str:
    """Returns what was seen, for the user."""
    scores = np.stack([rows[:, 4] for rows in runs])
    if not np.isfinite(scores).all():
        raise ReadingError("its scores hold NaN or infinity, so the weights are damaged")
    if (low := scores.min()) < 0 or scores.max() > 1.001:
        raise ReadingError(f"its scores run from {low:.3g} to {scores.max():.3g}, not from 0 to 1")
    if (scores == scores[0]).all():
        return (
            f"warning: it gives the same scores for all {len(runs)} trial pictures. If they are not all one "
            "class to it, see --mean and --std. --check-images DIR checks it on your own pictures."
        )
    best = scores.max(axis=1)
    return f"Checked on {len(runs)} pictures, whose best classes score {best.min():.2f} to {best.max():.2f}."
