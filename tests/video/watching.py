"""A run of videos that is read on another thread, so that a test can act on its cameras meanwhile."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from types import SimpleNamespace
from urllib.request import urlopen

from tests.support.waiting import wait_until


@contextmanager
def watching(client, model, sources, **keywords):
    seen = SimpleNamespace(frames=[], arrivals=[], problems=[])
    seen.run = client.detect_video(
        model, sources, on_problem=lambda *each: seen.problems.append(each), **keywords
    )

    def read():
        for frame in seen.run:
            seen.arrivals.append(time.monotonic())
            seen.frames.append(frame)

    def more(name, count=10):
        """Wait for that many further frames of a source, and give the seconds that they took."""
        start, started = len(seen.frames), time.monotonic()
        wait_until(
            lambda: reading.done() or sum(each.source == name for each in seen.frames[start:]) >= count
        )
        assert not reading.done(), (reading.result(), seen.problems)
        return time.monotonic() - started

    seen.more = more
    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(read)
        with seen.run:
            yield seen
        reading.result()


def assert_rising(frames):
    assert all(one.index < other.index and one.time < other.time for one, other in pairwise(frames))


def metric(server, name, model):
    with urlopen(f"http://{server.metrics_url}/metrics") as reply:
        lines = reply.read().decode().splitlines()
    return sum(
        float(line.split()[-1])
        for line in lines
        if line.startswith(f"boxwright_{name}{{") and f'"{model}"' in line
    )
