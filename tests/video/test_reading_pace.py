"""A camera's reader, on a clock of the test's own: its rests, its gulps, and when its packets came."""

from types import SimpleNamespace

import pytest

from boxwright_client.video import backlog, reading_pace
from boxwright_client.video.decoding import RawPacket

RATE, START = 30, 100.0
PLAIN, B_FRAMES = [0], [3, 1, 0, 2]


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=START, monotonic=lambda: clock.now)
    for module in (backlog, reading_pace):
        monkeypatch.setattr(module, "time", clock)
    return clock


def read(clock, order, count=300, is_a_frame_behind=False, held_up_at=None):
    """Each packet once it is noted, with when it was sent."""
    pace = reading_pace.ReadingPace(is_a_frame_behind)
    for number in range(count):
        asked_at, sent_at = clock.now, START + number / RATE
        clock.now = max(clock.now + 0.0005, sent_at + is_a_frame_behind / RATE) + (number == held_up_at)
        turn, place = divmod(number, len(order))
        packet = RawPacket(b"", (turn * len(order) + order[place]) * 10**6 // RATE, not number)
        pace.note(packet.pts, asked_at)
        yield packet, pace, sent_at
        clock.now += pace.rest_s


def runs_sent(clock, order):
    """As the numbers of their frames, once the order is known."""
    waiting, runs = backlog.Backlog(), []
    for packet, pace, _ in read(clock, order):
        waiting.add(packet, pace.arrived, pace.send_by)
        if waiting.is_ready:
            runs.append([round(each.pts * RATE / 10**6) for each in waiting.take(None).packets])
    return runs[10:]


@pytest.mark.parametrize("is_a_frame_behind", [False, True])
@pytest.mark.parametrize(("order", "longest_lag_s"), [(PLAIN, 0.05), (B_FRAMES, 0.08)])
def test_a_reader_rests_only_once_it_has_caught_up(clock, order, longest_lag_s, is_a_frame_behind):
    lags, rests = [], 0
    for _, pace, sent_at in read(clock, order, 300, is_a_frame_behind, held_up_at=150):
        assert len(lags) < 10 or pace.arrived == pytest.approx(sent_at, abs=0.005)
        lags.append(clock.now - sent_at - is_a_frame_behind / RATE)
        rests += pace.rest_s > 0
    assert max(lags[10:150] + lags[190:]) < longest_lag_s
    assert 60 < rests < 110


def test_a_gulp_goes_in_one_run(clock):
    lengths = [len(run) for run in runs_sent(clock, PLAIN)]
    assert max(lengths) == 3 and lengths.count(3) > 0.8 * len(lengths)


@pytest.mark.parametrize("order", [[1, 0], [2, 0, 1], B_FRAMES])
def test_a_run_ends_with_the_b_frame_that_its_first_frame_waits_for(clock, order):
    runs = runs_sent(clock, order)
    assert runs and all(run == [min(run) + place for place in order] for run in runs)


@pytest.mark.parametrize("order", [PLAIN, B_FRAMES])
def test_a_camera_that_stalls_in_a_gulp_has_its_packets_sent_anyway(clock, order):
    waiting = backlog.Backlog()
    for packet, pace, _ in read(clock, order):
        waiting.add(packet, pace.arrived, pace.send_by)
        if packet.pts > 10**6 and not waiting.is_ready:
            break
        waiting.take(None)
    assert not waiting.is_ready
    clock.now += 0.15
    assert waiting.is_ready
