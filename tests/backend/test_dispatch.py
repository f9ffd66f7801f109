"""Which orders the hub runs together, with lanes that finish only when the test says so."""

from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from threading import Event
from types import SimpleNamespace

import pytest

from boxwright.hub.dispatch import Dispatcher, Work
from boxwright.manifest import Serving
from boxwright.pictures import Picture
from tests.support.graphs import blob_detector
from tests.support.waiting import wait_until

LANES = 3


class HeldLanes:
    """An order is known by its name, which is also its reply."""

    def __init__(self, pool):
        detector = blob_detector().manifest.detector
        workspace = SimpleNamespace(serving=Serving(max_batch=32), detector=detector)
        lanes = [SimpleNamespace(workspace=workspace, busy=False) for _ in range(LANES)]
        self._dispatcher = Dispatcher(lanes, self._run)
        self._pixels = detector.recipe.height * detector.recipe.width
        self._pool, self._started = pool, SimpleQueue()
        self.replies, self.releases = {}, {}

    def order(self, name, pictures, enlarged=1):
        """Returns once the order is running or waiting, so that orders arrive in the test's sequence."""
        work = Work([Picture(name, enlarged * self._pixels)] * pictures, [], [])
        self.releases[name] = Event()
        self.replies[name] = self._pool.submit(self._dispatcher.submit, work)
        wait_until(lambda: not self._started.empty() or name in self.waiting())

    def waiting(self):
        with self._dispatcher._lock:
            return "".join(waiter.work.pictures[0].content for waiter in self._dispatcher._waiting)

    def next_batch(self):
        return self._started.get(timeout=30)

    def finish(self, batch):
        self.releases[batch[0]].set()
        assert [self.replies[name].result(timeout=30) for name in batch] == list(batch)

    def _run(self, lane, orders):
        assert not lane.busy
        lane.busy = True
        names = [work.pictures[0].content for work in orders]
        self._started.put("".join(names))
        self.releases[names[0]].wait()
        lane.busy = False
        return names


@pytest.fixture
def lanes():
    with ThreadPoolExecutor(16) as pool:
        held = HeldLanes(pool)
        yield held
        for release in held.releases.values():
            release.set()


def start(lanes, names, pictures, enlarged=1):
    for name in names:
        lanes.order(name, pictures, enlarged)
        assert lanes.next_batch() == name


def test_light_orders_behind_two_others_wait_and_run_as_one(lanes):
    start(lanes, "ab", 1)
    for name in "cde":
        lanes.order(name, 2)
    assert lanes.waiting() == "cde"
    lanes.finish("b")
    assert lanes.next_batch() == "cde"
    lanes.finish("cde")


@pytest.mark.parametrize(("pictures", "enlarged"), [(15, 1), (3, 5)])
def test_waiting_orders_take_a_free_lane_once_they_are_worth_it(lanes, pictures, enlarged):
    start(lanes, "ab", 1)
    lanes.order("c", pictures, enlarged)
    assert lanes.waiting() == "c"
    lanes.order("d", 1)
    assert lanes.next_batch() == "cd"


def test_orders_run_in_sequence_and_never_overfill_a_batch(lanes):
    start(lanes, "abc", 32)
    for name, pictures in zip("defgh", (20, 12, 1, 32, 1), strict=True):
        lanes.order(name, pictures)
    running = "a"
    for expected in ("de", "f", "g", "h"):
        lanes.finish(running)
        running = lanes.next_batch()
        assert running == expected
