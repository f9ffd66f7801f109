"""Choose the concurrencies to measure, and for how long."""

import time
from collections.abc import Sequence
from dataclasses import replace

from boxwright_client import Client
from boxwright_tools.measuring.perf_analyzer import Load, Measurement

_MOST_CONCURRENCY = 512
_WORTHWHILE_GAIN = 1.05
# Two round trips in each of perf_analyzer's three windows; it fails on a window with no reply.
_ROUND_TRIPS = 6


def probe_rate(url: str, model: str, picture: bytes) -> float:
    """One client's images a second, roughly. A wrong address or name gets the client's clear error."""
    with Client(url) as client:
        client.detect(model, picture)
        started = time.perf_counter()
        client.detect(model, picture)
        return 1 / (time.perf_counter() - started)


def long_enough(load: Load, images_per_second: float) -> Load:
    """Lengthen a load for a model that answers at about this rate."""
    return replace(load, seconds=max(load.seconds, _ROUND_TRIPS * load.concurrency / images_per_second))


def next_concurrency(points: Sequence[Measurement]) -> int | None:
    """Double from one, until two doublings in a row have gained nothing."""
    if not points:
        return 1
    rates = [point.images_per_second for point in points]
    levelled_off = len(rates) > 2 and max(rates[-2:]) < _WORTHWHILE_GAIN * max(rates[:-2])
    doubled = 2 * points[-1].concurrency
    return None if levelled_off or doubled > _MOST_CONCURRENCY else doubled
