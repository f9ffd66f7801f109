"""How long an object may go unseen before it is taken to have left. Trackers and counters agree on this."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

# A track ends when frames have lacked its object for this long.
LONGEST_UNSEEN_S = 5.0
# When no frames come at all, as while a camera reconnects, the tracks of still objects last this long.
LONGEST_OUTAGE_S = 30.0
# Such a gap counts as this much time unseen, so that tracks end even if frames only ever come far apart.
OUTAGE_COUNTS_S = 1.0
_LONGEST_COVERED_S = 60.0


def patience_s(still_s: ArrayLike) -> NDArray[np.float64]:
    """For objects that had stood still for so long when they were last seen.

    Things leave by moving. So a parked car that vanishes is probably behind a bus, and is waited for longer.
    """
    return np.minimum(np.maximum(np.multiply(still_s, 0.5), LONGEST_UNSEEN_S), _LONGEST_COVERED_S)
