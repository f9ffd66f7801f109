"""The growing pause between attempts: of a request, a camera, a video's sequence, or a runner's start."""

import random


class BackOff:
    """Each pause is drawn within `jitter` of its length, so that those who failed together return apart.

    The first `immediate_retries` have no pause at all.
    """

    def __init__(
        self, first_s: float, longest_s: float, jitter: float = 0, immediate_retries: int = 0
    ) -> None:
        self._first_s, self._longest_s = first_s, longest_s
        self._jitter, self._immediate_retries = jitter, immediate_retries
        self.reset()

    def reset(self) -> None:
        self.retries = 0
        self.pause_s = self._first_s  # the length of the next one

    def next_pause_s(self, growth: float = 2) -> float:
        """Counts a retry. The pause after this one will be `growth` times as long."""
        self.retries += 1
        if self.retries <= self._immediate_retries:
            return 0
        pause_s, self.pause_s = self.pause_s, min(self.pause_s * growth, self._longest_s)
        return pause_s * random.uniform(1 - self._jitter, 1 + self._jitter)
