"""The waiting room's policy, on a clock of the test's own."""

import math
import random
from collections import Counter

import pytest

from boxwright.serving.waiting_room import Waiter, WaitingRoom


class Front:
    """Serves a room at a steady rate. `endings` has each request's time, client and fate."""

    def __init__(self, rate):
        self.room, self.now, self.endings = WaitingRoom(), 0.0, []
        self._seconds, self._batch, self._done_at = 1 / rate, [], math.inf

    def send(self, at, client, deadline=math.inf):
        self.run_until(at)
        if self.room.sheds(self._seconds, at):
            self.endings.append((at, client, "refused"))
            return
        self.room.add(Waiter(client, None, lambda: self.now > at + deadline, at, 1, 10))
        if not self._batch:
            self._start()

    def run_until(self, end):
        while self._batch and self._done_at <= end:
            self.now = self._done_at
            self._leave([each for each in self._batch if not each.is_cancelled()], self._batch, "late")
            self._start()
        self.now = end

    def fates(self, client, start=0, stop=math.inf):
        return Counter(fate for at, whose, fate in self.endings if whose == client and start <= at < stop)

    def _start(self):
        self._batch = []
        while self.room.waiters and not self._batch:
            self._leave([], self.room.take_cancelled(), "dropped")
            taken = self.room.take(self._seconds, 1000, 1 << 30, self.now)
            self._batch = [each for each in taken if not each.is_cancelled()]
            self._leave([], [each for each in taken if each.is_cancelled()], "dropped")
        self._done_at = self.now + len(self._batch) * self._seconds

    def _leave(self, answered, everyone, others_fate):
        self.room.leave(answered, [each for each in everyone if each not in answered], self.now)
        self.endings += [
            (self.now, each.request, "answered" if each in answered else others_fate) for each in everyone
        ]


def arrivals(rate, seconds, seed=0):
    chance, at = random.Random(seed), 0
    while (at := at + chance.expovariate(rate)) < seconds:
        yield at


@pytest.mark.parametrize("times_capacity", [2, 10])
@pytest.mark.parametrize(("rate", "deadline"), [(6, 2), (50, 2), (50, 1), (50, 8), (400, 2)])
def test_an_overload_is_answered_at_capacity_throughout_and_its_excess_is_turned_away(
    rate, deadline, times_capacity
):
    front = Front(rate)
    for at in arrivals(times_capacity * rate, 40):
        front.send(at, "hasty", deadline)
    assert (
        min(front.fates("hasty", start, start + 5)["answered"] for start in range(0, 40, 5)) >= 0.8 * 5 * rate
    )
    at_last = front.fates("hasty", 35)
    assert at_last["refused"] > 10 * (at_last["dropped"] + at_last["late"])
    front.run_until(41.1 if deadline <= 2 else 45)
    assert (front.room.waiters, front.room.pictures, front.room.nbytes) == ([], 0, 0)


@pytest.mark.parametrize("rate", [6, 8, 12])
def test_a_slow_server_loses_little_before_it_knows_the_deadline(rate):
    for seed in range(50):
        front = Front(rate)
        for at in arrivals(2 * rate, 6, seed):
            front.send(at, "hasty", 2)
        assert front.fates("hasty", 0, 5)["answered"] >= 0.85 * 5 * rate


def test_patient_clients_are_answered_in_order_however_long_they_wait():
    front = Front(5)
    for number, at in enumerate(arrivals(50, 10)):
        front.send(at, number)
    front.run_until(1000)
    assert [(client, fate) for _, client, fate in front.endings] == [
        (each, "answered") for each in range(number + 1)
    ]


def test_a_client_that_goes_away_costs_a_patient_one_nothing():
    front = Front(20)
    for number, at in enumerate(arrivals(60, 30)):
        if at < 5 and number % 2:
            front.send(at, "interrupted", deadline=5 - at)
        else:
            front.send(at, "patient")
    front.run_until(1000)
    assert set(front.fates("patient")) == {"answered"}
    assert front.fates("interrupted")["dropped"] > 50


def test_a_burst_that_is_given_up_as_it_arrives_turns_nobody_away():
    front = Front(200)
    for at in arrivals(2000, 0.5):
        front.send(at, "interrupted", deadline=0.02)
    front.send(0.5, "patient")
    front.run_until(1000)
    assert front.fates("patient") == {"answered": 1}
    assert not front.fates("interrupted")["refused"]


def test_a_few_hasty_requests_do_not_turn_a_patient_client_away():
    front = Front(50)
    for number, at in enumerate(arrivals(100, 30)):
        front.send(at, *(("patient",) if number % 25 else ("hasty", 1)))
    front.run_until(1000)
    assert set(front.fates("patient")) == {"answered"}


def test_a_patient_request_in_an_overload_is_not_passed_over_for_ever():
    front, sent = Front(50), False
    for at in arrivals(100, 20):
        if at > 3.5 and not sent:
            front.send(at, "patient")
            sent = True
        front.send(at, "hasty", 2)
    assert front.fates("patient", stop=7) == {"answered": 1}


def test_a_batch_keeps_to_its_limits_and_to_one_key_but_is_never_empty():
    room = WaitingRoom()
    for name, pictures, nbytes, key in [
        ("a", 9, 1, 0),
        ("b", 1, 60, 0),
        ("c", 1, 60, 0),
        ("d", 1, 1, 0),
        ("e", 1, 1, 1),
    ]:
        room.add(Waiter(name, None, bool, 0, pictures, nbytes, key))
    batches = [[each.request for each in room.take(0.001, 4, 100, 0)] for _ in range(5)]
    assert batches == [["a"], ["b"], ["c", "d"], ["e"], []]


def test_a_patient_burst_a_second_after_an_overload_is_all_held():
    front = Front(50)
    for at in arrivals(100, 15):
        front.send(at, "hasty", 2)
    for _ in range(500):
        front.send(16.6, "patient")
    front.run_until(1000)
    assert front.fates("hasty")["refused"] > 0
    assert front.fates("patient") == {"answered": 500}
