"""The state folder: counts, searches, what is deleted, a full disk, and what earlier releases wrote."""

import csv
import json
import os
import random
import shutil
import threading
import time
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

from boxwright_client import BoxwrightError
from boxwright_tools.cameras.counts import as_csv, counts_as_json, parse_time
from boxwright_tools.cameras.event_search import EventFilter, page_of_events
from boxwright_tools.cameras.history import Changes, History, Tally, recall, store
from boxwright_tools.cameras.problems import Problems
from boxwright_tools.cameras.retention import Retention
from boxwright_tools.cameras.settings import Keep
from boxwright_tools.cameras.state_folder import StateFolder
from boxwright_tools.server.supervisor import free_ports
from tests.cameras.shop import Watching
from tests.support.waiting import wait_until

DOOR = Tally("till", "door", "forward", "person")


@pytest.fixture
def folder(tmp_path):
    with (folder := StateFolder(tmp_path / "state")).held():
        yield folder


@pytest.fixture
def database(folder):
    with closing(folder.connect("rw")) as database:
        yield database


def crossings(clocks, **further):
    changes = Changes()
    for clock in clocks:
        event_id = f"{int(clock * 1000):011x}{random.getrandbits(56):014x}"
        event = {"id": event_id, "source": "till", "event": "cross", "line": "door", "label": "person"}
        changes.events.append((clock, event | further))
        changes.count(DOOR, clock)
    return changes


def read_counts(*arguments, **options):
    return json.loads(counts_as_json(*arguments, **options))


def save(database, changes):
    with database:
        store(database, changes)


@pytest.mark.parametrize(
    ("zone", "day", "hours"),
    [
        ("Europe/Oslo", "2026-10-25", 25),
        ("America/New_York", "2026-03-08", 23),
        ("Asia/Kathmandu", "2026-06-01", 24),
        ("America/Santiago", "2026-04-04", 25),
        ("Antarctica/Troll", "2026-10-25", 26),
    ],
)
def test_counts_follow_the_local_clock_when_it_changes(database, zone, day, hours):
    zone = ZoneInfo(zone)
    start = parse_time(day, zone)
    changes = crossings(start + 600 * step + 1 for step in range(-200, 400))
    changes.add_watched(*DOOR[:3], 600 * 600, until=start + 600 * 400)
    save(database, changes)
    (whole,) = read_counts(database, "day", start + 5, start + 10, zone=zone)
    assert (whole["start"][:19], whole["count"], whole["watched_seconds"]) == (
        f"{day}T00:00:00",
        6 * hours,
        3600 * hours,
    )
    rows = read_counts(database, "hour", start, start + 3600 * hours, zone=zone)
    assert [datetime.fromisoformat(row["start"]).timestamp() - start for row in rows] == [
        *range(0, 3600 * hours, 3600)
    ]
    assert {(row["count"], row["watched_seconds"]) for row in rows} == {(6, 3600)}


def test_a_gap_differs_from_a_quiet_hour(database):
    start = parse_time("2026-06-01T09:00Z")
    changes = crossings([start + 5])
    changes.add_watched(*DOOR[:3], 7200, until=start + 7200)
    changes.add_watched(*DOOR[:3], 60, until=start + 3 * 3600 + 60)
    save(database, changes)
    rows = read_counts(database, "hour", zone=ZoneInfo("UTC"))
    expected = [("person", 1, 3600), (None, 0, 3600), (None, 0, 0), (None, 0, 60)]
    assert [(row["label"], row["count"], row["watched_seconds"]) for row in rows] == expected


def test_names_stay_text_in_csv(database):
    (changes := Changes()).count(Tally("=1+1", "@a", "enter", "-b;=c"), 0)
    save(database, changes)
    _, row = csv.reader(as_csv(read_counts(database, "day")).splitlines())
    assert row[1:6] == ["'=1+1", "'@a", "enter", "'-b;'=c", "1"]


def test_pages_of_any_filter_hold_each_event_once(database):
    rng, changes = random.Random(0), Changes()
    for _ in range(300):
        plate = {"number": {"text": rng.choice(["AB 123", "XAB-1234", "42", "421"]), "score": 0.5}}
        changes.merge(
            crossings([rng.randrange(40)], source=rng.choice("aé"), label=rng.choice("xyz"), **plate)
        )
    save(database, changes)
    for wanted, text, matches in [
        (EventFilter(), "", lambda event: True),
        (
            EventFilter(["é"], ["cross"], ["door"], ["x", "y"]),
            "",
            lambda e: e["source"] == "é" and e["label"] != "z",
        ),
        (EventFilter(["a"]), "b12", lambda event: event["source"] == "a" and "B" in event["number"]["text"]),
        (EventFilter(), "42", lambda event: event["number"]["text"] == "42"),
    ]:
        found, before = page_of_events(database, wanted, 7, 5, 30, text)
        while before:
            more, before = page_of_events(database, wanted, 7, 5, 30, text, before)
            found += more
        stored = changes.events if text else sorted(changes.events, key=lambda each: each[0])
        expected = [event for clock, event in stored if 5 <= clock < 30 and matches(event)]
        assert expected and [json.loads(each.json) for each in found] == expected[::-1]


def test_old_events_and_footage_go_and_counts_stay(folder, database):
    now = time.time()
    save(database, changes := crossings([now - 86400 * days for days in (9, 8, 3, 2, 1)]))
    for clock, event in changes.events:
        (path := folder.media_file(event["id"], ".mp4")).parent.mkdir(parents=True)
        path.write_bytes(bytes(400_000))
        os.utime(path, (clock, clock))
    clips = sorted(folder.media.glob("*/*"))

    def trimmed(keep):
        retention = Retention(folder, lambda: keep)
        retention.trim_media()
        while retention.trim_events(database):
            pass
        return len(page_of_events(database, EventFilter(), 99_999)[0]), sorted(folder.media.glob("*/*"))

    assert trimmed(Keep(days=7)) == (3, clips[2:])
    assert trimmed(Keep(gigabytes=0.001)) == (3, clips[3:])
    save(database, crossings([now] * 5000))
    assert 500 < trimmed(Keep(gigabytes=0.001))[0] < 3000
    assert sum(row["count"] for row in read_counts(database, "day")) == 5005


def test_a_full_disk_loses_nothing_once_there_is_room(folder, database):
    history = History(folder, problems := Problems())
    most_pages = [1]

    def limit_size(writer):
        """SQLite then fails as it does on a full disk."""
        writer.execute(f"PRAGMA max_page_count = {most_pages[0]}")
        return False

    limit_size(history._database)
    history.add(crossings([time.time()] * 300))
    with writing(history, limit_size):
        wait_until(problems.all)
        assert "disk is full" in problems.all()[0] and history.last_number == 0
        history.add(crossings([time.time()] * 200))
        most_pages[0] = 10**6
        limit_size(history._database)
        wait_until(lambda: history.last_number == 500)
        assert not problems.all()
    assert recall(database, "till")[2] == {("door", "forward"): 500}


@contextmanager
def writing(history, tidy):
    (thread := threading.Thread(target=history.write_until_closed, args=(tidy,))).start()
    try:
        yield
    finally:
        history.close()
        thread.join()


def test_a_folder_that_was_let_go_opens_with_no_new_file(tmp_path):
    """So it opens on a full disk."""
    with (folder := StateFolder(tmp_path)).held(), writing(History(folder, Problems()), lambda _: False):
        files = set(tmp_path.iterdir())
    assert set(tmp_path.iterdir()) == files and len(files) == 4


def test_one_watch_has_a_folder_and_a_later_format_is_refused(folder, database):
    with pytest.raises(BoxwrightError, match="another `watch`"), StateFolder(folder.path).held():
        pass
    database.execute("PRAGMA user_version = 2")
    with pytest.raises(BoxwrightError, match="format 2"):
        folder.connect()


def test_a_folder_of_format_1_is_read_and_carried_on(tmp_path, boxwright):
    (unused,) = free_ports(1)
    watch = Watching(tmp_path, f"127.0.0.1:{unused}")
    shutil.copytree(Path(__file__).with_name("format-1"), watch.state)
    rows = json.loads(boxwright("counts", "--state", watch.state, "--by", "day", "--json").out)
    assert {(row["place"], row["direction"], row["count"]) for row in rows if row["count"]} == {
        ("door", "forward", 1),
        ("door", "backward", 1),
        ("queue", "enter", 1),
    }
    watch.file.write_text(
        "keep: {days: 99999}\ncameras: {till: {url: 'rtsp://camera/', lines: {door: [0, 0, 0, 9]}}}"
    )
    with watch:
        assert watch.call("GET", "/ready").status == 503
        till = watch.get("/cameras/till")
        assert till["counts"] == {"door": {"forward": 1, "backward": 1}}
        assert till["health"]["reason"] == "waiting for the server"
        (linger,) = watch.events("event=linger")
        assert watch.get(linger["snapshot"]).startswith(b"\xff\xd8") and b"moov" in watch.get(linger["clip"])
        assert [each["event"] for each in watch.events("text=interrupted")] == ["offline"]
