"""Measures loads in turns, back and forth, so that a host that speeds up or slows down favours none."""

import sys
from collections.abc import Mapping

from boxwright_tools.measuring.perf_analyzer import Load, measure


def rates_in_turns(loads: Mapping[str, Load], rounds: int) -> dict[str, list[float]]:
    """Images a second. Each is also printed as it comes, in case the run is cut short."""
    rates: dict[str, list[float]] = {title: [] for title in loads}
    for number in range(rounds):
        for title in reversed(rates) if number % 2 else rates:
            rates[title].append(round(measure(loads[title]).images_per_second, 1))
            print(title, rates[title][-1], file=sys.stderr, flush=True)
    return rates
