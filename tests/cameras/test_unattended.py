"""`watch` through kills, outages and a full disk, and through a long run."""

import json
import math
import random
import resource
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import datetime
from itertools import pairwise
from urllib.parse import quote

import psutil
import pytest
import yaml

from boxwright.manifest import Serving
from boxwright_tools.cameras.event_search import EventFilter, events_between
from boxwright_tools.cameras.state_folder import StateFolder
from boxwright_tools.server.settings import ServerPorts
from boxwright_tools.server.supervisor import free_ports
from tests.cameras.shop import BROKER_PASSWORD, BROKER_USER, PLACES, RED, Broker, Watching, webhook
from tests.support.graphs import blob_detector
from tests.support.server import serving
from tests.support.waiting import wait_until
from tests.video.clips import RATE

ROUND_FRAMES = 60
ZONES = PLACES["zones"] | {"bench": [0, 80, 40, 80, 40, 96, 0, 96]}
REMEMBERED_S = 30


def pacing(number):
    """Red goes there and back, through the door and into the queue. Blue sits on the bench."""
    x = round(60 + 42 * math.sin(2 * math.pi * number / ROUND_FRAMES))
    return [((x - 14, 30, x + 14, 70), RED), ((6, 74, 30, 90), (20, 20, 230))]


def write_settings(watch, broker, cameras, **receivers):
    url = f"mqtt://{BROKER_USER}:{quote(BROKER_PASSWORD, '')}@127.0.0.1:{broker.port}"
    notify = {"home": {"mqtt": url, "home_assistant": True}, **receivers}
    watch.file.write_text(yaml.safe_dump({"model": "blobs", "notify": notify, "cameras": cameras}))


@contextmanager
def own_server(folder):
    """Gives its address, and a context in which it is stopped."""
    ports, stack = ServerPorts(*free_ports(3)), ExitStack()
    models = {"blobs": blob_detector(serving=Serving(layout="fused", max_batch=8))}

    @contextmanager
    def stopped():
        stack.close()
        yield
        stack.enter_context(serving(folder, {}, ports=ports))

    with stack:
        yield stack.enter_context(serving(folder, models, ports=ports)).grpc_url, stopped


class Mishaps:
    """Each method lasts until `watch` has felt it."""

    def __init__(self, watch, broker, hook, camera, server_stopped=None):
        self.watch, self.broker, self.hook, self.camera = watch, broker, hook, camera
        self.server_stopped = server_stopped
        self.outages = []  # the spans of time in which no frame can have been answered

    def counted(self):
        return sum(self.watch.get("/cameras/till")["counts"]["door"].values())

    def count_more(self, crossings=1):
        before = self.counted()
        wait_until(lambda: self.counted() >= before + crossings)

    def has_problem(self, words):
        return any(words in problem for problem in self.watch.get("/status")["problems"])

    def wait_until_offline(self):
        wait_until(lambda: self.watch.get("/cameras/till")["health"]["state"] == "offline")

    @contextmanager
    def blind(self):
        started = time.time()
        yield
        self.outages.append((started, time.time()))

    def kill_watch(self):
        self.watch.kill()
        with self.blind():
            self.watch.start()

    def kill_worker(self):
        wait_until(self.watch.workers)
        with suppress(psutil.NoSuchProcess):
            self.watch.workers()[0].kill()

    def stop_receivers(self):
        self.broker.stop()
        self.hook.status = 500
        self.count_more()
        wait_until(lambda: self.has_problem("home: ") and self.has_problem("ops: it answered 500"))
        self.hook.status = 204
        self.broker.start()

    def stop_camera(self):
        self.count_more()
        self.camera.is_off = True
        self.wait_until_offline()
        with self.blind():
            wait_until(lambda: "cannot open" in self.watch.get("/cameras/till")["health"]["reason"])
        self.camera.is_off = False

    def stop_server(self):
        self.count_more()
        with self.server_stopped(), self.blind():
            self.wait_until_offline()
            wait_until(lambda: self.watch.call("GET", "/ready").status == 503)

    def fill_disk(self):
        """No file of the process can grow, its log included."""
        process = psutil.Process(self.watch.process.pid)
        process.rlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        wait_until(lambda: self.has_problem("cannot write"))
        self.count_more(3)  # which outlasts a pause between tries, so that the first is in one that fails
        process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        wait_until(lambda: not self.has_problem("cannot write"))


def survive(folder, server_url, camera, names, server_stopped=None):
    rng, watch, shown = random.Random(0), Watching(folder, server_url), {}
    camera.scene = pacing
    rng.shuffle(names)
    with Broker(folder) as broker, webhook() as hook:
        till = {"url": camera.url, **PLACES, "zones": ZONES}
        write_settings(watch, broker, {"till": till}, ops={"webhook": hook.url})
        mishaps, started = Mishaps(watch, broker, hook, camera, server_stopped), time.monotonic()
        with watch:
            for name in names:
                if rng.random() < 0.8:  # the rest strike while it recovers
                    mishaps.count_more()
                time.sleep(rng.random() * 0.5)
                shown |= {each["id"]: each for each in watch.events()}
                getattr(mishaps, name)()
            mishaps.count_more(2)
            assert watch.call("DELETE", "/cameras/till").status == 204
            wait_until(lambda: watch.get("/events?limit=1")["events"][0].get("reason") == "removed")
            elapsed_s = time.monotonic() - started
            with closing(StateFolder(watch.state).connect()) as database:
                stored = [json.loads(each.json) for each in events_between(database, EventFilter(), 0, 10**9)]
            wait_until(lambda: stored[-1] in hook.events and stored[-1] in broker.events())
            counts = watch.get("/counts?by=day")

    for sent in (hook.events, broker.events()):
        assert [*{each["id"]: each for each in sent}.values()] == stored
    assert shown and all(each in stored for each in shown.values())

    check_counted_once(stored, counts)
    check_gaps(stored, counts, mishaps.outages, elapsed_s)


def check_counted_once(stored, counts):
    counted = Counter()
    for row in counts:
        counted[row["place"], row["direction"]] += row["count"]
    passes = [each for each in stored if each["event"] in ("cross", "enter", "exit")]
    assert counted == Counter(way_of(each) for each in passes if each["event"] != "exit")
    assert len(+counted) == 4
    for way in +counted:
        # A pass that fell in a gap is dated at the gap's end. Even then, red needs 0.41 rounds to pass again.
        clocks = sorted(clock_of(each) for each in passes if way_of(each) == way)
        assert all(later - earlier > ROUND_FRAMES / RATE / 3 for earlier, later in pairwise(clocks))
    for track, place in {(each["track_id"], way_of(each)[0]) for each in passes}:
        ways = [way_of(each) for each in passes if (each["track_id"], way_of(each)[0]) == (track, place)]
        assert all(earlier != later for earlier, later in pairwise(ways))
    sittings = [each for each in passes if each.get("zone") == "bench"]
    assert [each["event"] for each in sittings] == ["enter", "exit"] * counted["bench", "enter"]
    for left, back in zip(sittings[1::2], sittings[2::2], strict=False):
        assert back["time"] - left["time"] > REMEMBERED_S - 1
    appeared = [each["track_id"] for each in stored if each["event"] == "appear"]
    assert appeared == sorted(set(appeared))
    print(f"{len(stored)} events, {counted}")


def check_gaps(stored, counts, outages, elapsed_s):
    health = [each for each in stored if each["event"] in ("online", "offline")]
    assert ("online", "online") not in pairwise(each["event"] for each in health)
    offline = offline_spans(stored)
    for start, end in outages:
        assert any(since < (start + end) / 2 < until for since, until in offline), (start, end)
    online_s = clock_of(health[-1]) - clock_of(health[0]) - sum(end - start for start, end in offline[:-1])
    watched_s = sum(
        {row["start"]: row["watched_seconds"] for row in counts if row["place"] == "queue"}.values()
    )
    print(f"{watched_s:.0f} s watched, {online_s:.0f} s online, {elapsed_s:.0f} s in all")
    # Each crossing took half a round of watching, or less if it was the first after a gap.
    least_s = sum(each["event"] == "cross" for each in stored) * ROUND_FRAMES / RATE / 8
    assert least_s < watched_s < min(online_s + 1, elapsed_s - sum(end - start for start, end in outages))


def offline_spans(stored):
    """The last has no end, since the camera was removed."""
    spans = []
    for each in stored:
        is_open = spans and spans[-1][1] == math.inf
        if each["event"] == "offline" and not is_open:
            spans.append([clock_of(each), math.inf])
        elif each["event"] == "online" and is_open:
            spans[-1][1] = clock_of(each)
    return spans


def way_of(event):
    return event.get("line") or event["zone"], event.get("direction", event["event"])


def clock_of(event):
    return datetime.fromisoformat(event["clock"]).timestamp()


def test_each_mishap_loses_and_repeats_nothing(tmp_path, clients_server, camera):
    names = ["kill_watch", "kill_worker", "stop_receivers", "stop_camera", "fill_disk"]
    survive(tmp_path, clients_server.grpc_url, camera, names)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_fifty_kills_and_every_outage_lose_and_repeat_nothing(tmp_path, camera):
    names = ["kill_watch", "kill_worker"] * 25 + [
        "stop_receivers",
        "stop_camera",
        "stop_server",
        "fill_disk",
    ] * 2
    with own_server(tmp_path / "repo") as (url, stopped):
        survive(tmp_path, url, camera, names, stopped)


@pytest.fixture
def empty_watch(tmp_path, clients_server):
    watch = Watching(tmp_path, clients_server.grpc_url)
    with Broker(tmp_path, subscribes=False) as broker:
        write_settings(watch, broker, {})
        with watch:
            yield watch


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_memory_is_flat_over_a_thousand_cameras(empty_watch, camera):
    watch, used = empty_watch, []
    for turn in range(50):
        names = [f"camera-{turn}-{number}" for number in range(20)]
        for name in names:
            watch.put(name, {"url": camera.url, "max_fps": 2, **PLACES})
        for name in names:
            watch.wait_until_online(name)
        for name in names:
            assert watch.call("DELETE", f"/cameras/{name}").status == 204
        used.append(megabytes(watch))
    assert_flat(used)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_memory_is_flat_over_a_million_events(empty_watch, camera):
    def shuttling(number):
        x = round(64 + 16 * math.sin(2 * math.pi * number / 10))
        return [((x - 40, 30, x + 40, 70), RED)]

    camera.scene, watch, used = shuttling, empty_watch, []
    lines = {str(number): [60 + number / 50, 0, 60 + number / 50, 96] for number in range(400)}
    watch.put("door", {"url": camera.url, "lines": lines})
    with closing(StateFolder(watch.state).connect()) as database:
        while (stored := database.execute("SELECT ifnull(max(number), 0) FROM events").fetchone()[0]) < 10**6:
            used += [megabytes(watch)] * (stored // 20_000 - len(used))
            time.sleep(1)
    assert_flat(used)


def megabytes(watch):
    """Without the pages of files, which the kernel may drop, and so hide a leak."""
    uses = [each.memory_info() for each in (psutil.Process(watch.process.pid), *watch.workers())]
    return [round((each.rss - each.shared) / 1e6) for each in uses]


def assert_flat(used):
    """From a fifth of the way, when the caches are full."""
    print(used)
    assert sum(used[-1]) < 1.05 * max(map(sum, used[: len(used) // 5]))
