"""How soon `watch` answers for a page of events and a month's chart, with ten million events stored."""

import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from itertools import product
from statistics import median

import numpy as np
import urllib3

from benchmarks.study import Study
from benchmarks.watch_rig import WatchClient
from boxwright_client import BoxwrightError
from boxwright_client.video.news import iso_time
from boxwright_tools.cameras.state_folder import QUARTER_DTYPE, QUARTERS_A_DAY, WATCHED, StateFolder
from boxwright_tools.server.supervisor import free_ports

_EVENTS, _CAMERAS, _DAYS = 10_000_000, 100, 30
_LABELS = ("person", "car", "bicycle")
_KINDS = (
    ("appear", ""),
    ("leave", ""),
    ("cross", "door"),
    ("enter", "bay"),
    ("exit", "bay"),
    ("linger", "bay"),
)
_DIRECTIONS = (("door", "forward"), ("door", "backward"), ("bay", "enter"))
_TURNS = 5
_PADDING = " " * 160  # which makes each event as long as a real one


def history(study: Study) -> None:
    client = WatchClient(study.scratch)
    with (folder := StateFolder(client.state)).held():
        pass  # which makes it
    with closing(folder.connect("rw")) as database:
        _fill(database)
    (file := study.scratch / "history.yaml").write_text("keep: {days: 60}\n")
    middle = iso_time(time.time() - _DAYS * 86400 / 2).replace("+00:00", "Z")
    queries = {
        "newest": "/events",
        "one_camera": "/events?camera=7",
        "alerts": "/events?event=linger,crowd",
        "one_label_15_days_ago": f"/events?label=car&until={middle}",
        "every_filter": f"/events?camera=7&event=cross&place=door&label=car&until={middle}",
        "no_match": "/events?event=offline",
        "text": "/events?text=AB12340",
        "common_text_one_camera": "/events?text=AB1&camera=7",
        "month_by_hour_one_camera": "/counts?by=hour&since=30d&camera=7",
        "month_by_day_all_cameras": "/counts?by=day&since=30d",
    }
    # The history can be read with no server, so it is given a port that has none.
    command = [
        sys.executable,
        "-m",
        "boxwright_tools",
        "watch",
        str(file),
        f"--url=127.0.0.1:{free_ports(1)[0]}",
    ]
    with subprocess.Popen([*command, *client.flags], stderr=subprocess.DEVNULL) as process:
        try:
            _wait_for(client, process)
            figures = {f"{name}_ms": _median_ms(client, path) for name, path in queries.items()}
        finally:
            process.terminate()
    study.record("history", gigabytes=round(folder.database.stat().st_size / 1e9, 1), **figures)


def _fill(database: sqlite3.Connection) -> None:
    """In SQL, since `watch` itself would take a quarter of an hour. One event in ten has a plate's text."""
    cameras, now = [str(number) for number in range(_CAMERAS)], time.time()
    topics = [(camera, *kind, label) for camera, kind, label in product(cameras, _KINDS, _LABELS)]
    database.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = OFF; PRAGMA cache_size = -500000")
    database.executemany("INSERT INTO topics VALUES (NULL, ?, ?, ?, ?)", topics)
    database.execute(
        """WITH RECURSIVE numbers(n) AS (VALUES (1) UNION ALL SELECT n + 1 FROM numbers WHERE n < :events)
        INSERT INTO events SELECT n, printf('%025x', n), 1 + abs(random()) % :topics, :start + n * :step,
            printf('{"id":"%025x"%s}', n, :padding) FROM numbers""",
        {
            "events": _EVENTS,
            "topics": len(topics),
            "start": now - _DAYS * 86400,
            "step": _DAYS * 86400 / _EVENTS,
            "padding": _PADDING,
        },
    )
    database.execute(
        """INSERT INTO event_words (rowid, words)
        SELECT number, printf(' ab%05d ', abs(random()) % 100000) FROM events WHERE number % 10 = 0"""
    )
    days, random = range(int(now // 86400) - _DAYS, int(now // 86400) + 1), np.random.default_rng(0)
    for camera, direction, label in product(cameras, _DIRECTIONS, (WATCHED, *_LABELS)):
        tally = (camera, *direction, label, days.start * QUARTERS_A_DAY, days.stop * QUARTERS_A_DAY - 1)
        number = database.execute("INSERT INTO tallies VALUES (NULL, ?, ?, ?, ?, 0, ?, ?)", tally).lastrowid
        amounts = random.poisson(1.3, (len(days), QUARTERS_A_DAY)).astype(QUARTER_DTYPE)
        rows = ((day, number, row.tobytes()) for day, row in zip(days, amounts, strict=True))
        database.executemany("INSERT INTO tally_days VALUES (?, ?, ?)", rows)
    database.executescript("PRAGMA journal_mode = WAL")


def _wait_for(client: WatchClient, process: "subprocess.Popen[bytes]") -> None:
    while process.poll() is None:
        with suppress(FileNotFoundError, urllib3.exceptions.HTTPError):
            client.get("/status")
            return
        time.sleep(0.1)
    raise BoxwrightError(f"watch ended with status {process.returncode}")


def _median_ms(client: WatchClient, path: str) -> float:
    times = []
    for _ in range(_TURNS):
        started = time.perf_counter()
        client.get(path)
        times.append(time.perf_counter() - started)
    return round(1000 * median(times), 1)
