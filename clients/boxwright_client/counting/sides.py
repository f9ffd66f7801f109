"""Which side of a line or a zone's border an object is on, however its box trembles.

A crossing counts at once. The next counts only when the object has been clear of the border, on either side.
"""

from dataclasses import dataclass


@dataclass(slots=True)
class Side:
    is_positive: bool  # as counted
    is_clear: bool  # it has been clear of the border since it was last counted
    strayed_at: float | None = None  # when it went over, if that is not yet counted

    def move(self, is_positive: bool, is_clear: bool, time: float) -> float | None:
        """If it has now changed sides, the time at which it went over."""
        if is_positive == self.is_positive:
            self.is_clear |= is_clear
            self.strayed_at = None
            return None
        crossed_at = time if self.strayed_at is None else self.strayed_at
        if not (is_clear or self.is_clear):
            self.strayed_at = crossed_at
            return None
        self.is_positive, self.is_clear, self.strayed_at = is_positive, is_clear, None
        return crossed_at
