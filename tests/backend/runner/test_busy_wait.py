"""When a front or a runner polls through a wait, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

from boxwright import sizing
from boxwright.runner import sockets

SHORT_S, LONG_S = 0.001, 0.03


@pytest.fixture
def waits(monkeypatch):
    """For each wait, whether it is polled at its start and at its end. None is one that had no `begin`."""
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(sockets, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def run(lengths, cores=16):
        monkeypatch.setattr(sizing, "cores", lambda: cores)
        watch, polled = sockets.BusyWait(), []
        for seconds in lengths:
            if seconds:
                watch.begin()
            at_start = watch.is_on()
            clock.now += seconds or SHORT_S
            polled.append((at_start, watch.is_on()))
            watch.end()
            assert not watch.is_on()
        return polled

    return run


def test_polling_starts_after_a_run_of_short_waits(waits):
    assert waits([SHORT_S] * 10) == [(False, False)] * 8 + [(True, True)] * 2


def test_a_long_wait_ends_in_sleep_and_so_do_the_next(waits):
    assert waits([*[SHORT_S] * 8, LONG_S, SHORT_S])[8:] == [(True, False), (False, False)]


@pytest.mark.parametrize(
    ("lengths", "cores"),
    [([LONG_S] * 20, 16), ([SHORT_S, SHORT_S, None] * 20, 16), ([SHORT_S] * 20, 6)],
    ids=["a slow network", "a heavy load", "few cores"],
)
def test_it_never_polls_where_that_would_waste_a_core(waits, lengths, cores):
    assert set(waits(lengths, cores)) == {(False, False)}
