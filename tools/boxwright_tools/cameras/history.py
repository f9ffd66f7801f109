"""Writes the history. One thread commits whatever has gathered, or holds it in memory if the disk is full."""

import json
import re
import sqlite3
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright_client.video.news import CameraEvent
from boxwright_tools.cameras.problems import Problems, say
from boxwright_tools.cameras.state_folder import (
    QUARTER_DTYPE,
    QUARTER_S,
    QUARTERS_A_DAY,
    WATCHED,
    StateFolder,
)

DISK = "disk"  # the subject of its problem
# Events are written at once. The rest waits this long for company, as does another try after a failure.
_LAZY_S = 2.0
_MOST_HELD_EVENTS = 100_000
_MOST_WAITING_EVENTS = 5000  # while the disk works
_ROWS_AT_ONCE = 128
# Copying the log into the database holds up a commit. A long log repeats pages, so it takes little longer.
_WAL_PAGES, _MOST_WAL_BYTES = 6000, 32 << 20
_KEYS_WITHOUT_WORDS = {*CameraEvent._fields, "event", "snapshot", "clip"} - {"reason"}


class Tally(NamedTuple):
    camera: str
    place: str
    direction: str
    label: str


class CameraMemory(NamedTuple):
    width: int | None = None  # of the first picture that it ever sent
    height: int | None = None
    last_track_id: int = 0
    online_at: float | None = None  # when it was last known to be online, unless it has gone offline since


class Checkpoint(NamedTuple):
    code_version: str
    handover: bytes
    objects: bytes


class Delivery(NamedTuple):
    last_number: int  # of the last event that its receiver has taken
    retained_topics: str = "[]"  # in JSON


@dataclass
class Changes:
    """They are stored together or not at all. A row that is None is deleted."""

    events: list[tuple[float, dict[str, Any]]] = field(default_factory=list)  # each with its clock
    amounts: defaultdict[tuple[Tally, int], float] = field(default_factory=lambda: defaultdict(float))
    cameras: dict[str, CameraMemory] = field(default_factory=dict)
    checkpoints: dict[str, Checkpoint | None] = field(default_factory=dict)
    deliveries: dict[str, Delivery | None] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def count(self, tally: Tally, clock: float) -> None:
        self.amounts[tally, int(clock // QUARTER_S)] += 1

    def add_watched(self, camera: str, place: str, direction: str, seconds: float, until: float) -> None:
        """Even 0 seconds show that the place existed then."""
        tally, quarter = Tally(camera, place, direction, WATCHED), int(until // QUARTER_S)
        while True:
            share = min(seconds, until - quarter * QUARTER_S)
            self.amounts[tally, quarter] += share
            seconds, until, quarter = seconds - share, quarter * QUARTER_S, quarter - 1
            if seconds <= 0:
                return

    def merge(self, later: "Changes") -> None:
        self.events += later.events
        for key, amount in later.amounts.items():
            self.amounts[key] += amount
        self.cameras |= later.cameras
        self.checkpoints |= later.checkpoints
        self.deliveries |= later.deliveries


class History:
    """Any thread may `add`. Read what was stored earlier before `write_until_closed` starts."""

    def __init__(self, folder: StateFolder, problems: Problems) -> None:
        self._folder, self._problems = folder, problems
        self._database = folder.connect("rw")
        # Whatever has been sent must outlast a power cut.
        self._database.executescript(
            f"""PRAGMA synchronous = FULL; PRAGMA wal_autocheckpoint = {_WAL_PAGES};
            PRAGMA journal_size_limit = {_MOST_WAL_BYTES}"""
        )
        self._lock, self._is_due = threading.Lock(), threading.Event()
        self._waiting, self._is_closed = Changes(), False
        self.listeners: set[Callable[[], object]] = set()  # called once new events are stored
        self.last_number: int
        (self.last_number,) = self._database.execute(
            "SELECT ifnull(max(seq), 0) FROM sqlite_sequence"
        ).fetchone()
        self.unstored_events = 0

    def deliveries(self) -> dict[str, Delivery]:
        return {name: Delivery(*row) for name, *row in self._database.execute("SELECT * FROM deliveries")}

    def add(self, changes: Changes) -> None:
        with self._lock:
            self._waiting.merge(changes)
            self.unstored_events += len(changes.events)
        if changes.events and DISK not in self._problems:
            self._is_due.set()

    @property
    def is_behind(self) -> bool:
        """Whether events come faster than a working disk takes them."""
        return self.unstored_events > _MOST_WAITING_EVENTS and DISK not in self._problems

    def write_until_closed(self, tidy: Callable[[sqlite3.Connection], bool]) -> None:
        """`tidy` does a little deleting between commits, and says whether it has more to do."""
        held, has_more, is_last = Changes(), False, False
        while not is_last:
            self._is_due.wait(0 if has_more else _LAZY_S)
            self._is_due.clear()
            is_last = self._is_closed
            with self._lock:
                waiting, self._waiting = self._waiting, Changes()
            held.merge(waiting)
            try:
                if held:
                    self._commit(held)
                    held = Changes()
                has_more = tidy(self._database)
            except sqlite3.OperationalError as error:
                has_more = False
                self._note_failure(error, held)
            with self._lock:
                self.unstored_events = len(held.events) + len(self._waiting.events)
        if held.events:
            say(f"error: {len(held.events):,} events and their counts could not be stored, and are lost")
        with closing(self._database), suppress(sqlite3.OperationalError):
            self._database.execute("PRAGMA wal_checkpoint")

    def close(self) -> None:
        self._is_closed = True
        self._is_due.set()

    def _note_failure(self, error: sqlite3.Error, held: Changes) -> None:
        problem = f"cannot write in {self._folder.path}: {error}. Counting goes on in memory"
        if len(held.events) >= _MOST_HELD_EVENTS:
            del held.events[:-_MOST_HELD_EVENTS]
            self._problems.note(DISK, f"{problem}, but only the last {_MOST_HELD_EVENTS:,} events are kept")
        else:
            self._problems.note(DISK, f"{problem}, and events will be stored and sent once there is room")

    def _commit(self, changes: Changes) -> None:
        with self._database as database:
            number = store(database, changes)
        self._problems.clear(DISK, "the history is being written again")
        if number:
            self.last_number = number
            for listener in list(self.listeners):
                listener()


def store(database: sqlite3.Connection, changes: Changes) -> int | None:
    """Gives the number of the last event, if there are any.

    Each statement gives up Python's lock, and an alert waits while it is won back. So each takes many rows.
    """
    number = _add_events(database, changes.events)
    _add_amounts(database, changes.amounts)
    _put_rows(database, "cameras", "name", changes.cameras)
    _put_rows(database, "checkpoints", "camera", changes.checkpoints)
    _put_rows(database, "deliveries", "receiver", changes.deliveries)
    return number


def recall(
    database: sqlite3.Connection, name: str
) -> tuple[CameraMemory, Checkpoint | None, Counter[tuple[str, str]]]:
    """What is stored about a camera, with its totals by place and direction."""
    memory = database.execute("SELECT * FROM cameras WHERE name = ?", (name,)).fetchone()
    checkpoint = database.execute("SELECT * FROM checkpoints WHERE camera = ?", (name,)).fetchone()
    totals = database.execute(
        "SELECT place, direction, sum(total) FROM tallies WHERE camera = ? AND label != ? GROUP BY 1, 2",
        (name, WATCHED),
    )
    return (
        CameraMemory(*memory[1:]) if memory else CameraMemory(),
        Checkpoint(*checkpoint[1:]) if checkpoint else None,
        Counter({(place, direction): int(total) for place, direction, total in totals}),
    )


def searchable(text: str) -> str:
    """So that ab-123 finds AB 123."""
    return re.sub(r"[\W_]", "", text.casefold())


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _add_events(database: sqlite3.Connection, events: list[tuple[float, dict[str, Any]]]) -> int | None:
    if not events:
        return None
    topics = [
        (event["source"], event["event"], event.get("line") or event.get("zone", ""), event.get("label", ""))
        for _, event in events
    ]
    _execute(database, "INSERT OR IGNORE INTO topics (camera, kind, place, label) {}", [*set(topics)])
    *_, last = _execute(
        database,
        """INSERT INTO events (id, clock, json, topic) SELECT column1, column2, column3,
            (SELECT id FROM topics WHERE (camera, kind, place, label) = (column4, column5, column6, column7))
        FROM ({})""",
        [
            (event["id"], clock, json.dumps(event, separators=(",", ":")), *topic)
            for (clock, event), topic in zip(events, topics, strict=True)
        ],
    )
    words = [
        (number, f" {' '.join(map(searchable, _texts([event[key] for key in further])))} ")
        for number, (_, event) in enumerate(events, (last.lastrowid or 0) - len(events) + 1)
        if (further := event.keys() - _KEYS_WITHOUT_WORDS)
    ]
    _execute(database, "INSERT INTO event_words (rowid, words) {}", words)
    return last.lastrowid


def _add_amounts(database: sqlite3.Connection, amounts: Mapping[tuple[Tally, int], float]) -> None:
    _execute(
        database,
        """INSERT INTO tallies (camera, place, direction, label, total, first_quarter, last_quarter) {}
        ON CONFLICT DO UPDATE SET total = total + excluded.total,
            first_quarter = min(first_quarter, excluded.first_quarter),
            last_quarter = max(last_quarter, excluded.last_quarter)""",
        [(*tally, amount, quarter, quarter) for (tally, quarter), amount in amounts.items()],
    )
    added = defaultdict[tuple[Tally, int], NDArray[Any]](lambda: np.zeros(QUARTERS_A_DAY, QUARTER_DTYPE))
    for (tally, quarter), amount in amounts.items():
        added[tally, quarter // QUARTERS_A_DAY][quarter % QUARTERS_A_DAY] = amount
    found = _execute(
        database,
        """SELECT json_group_array(json_array(column1, column2, id, hex(quarters))) FROM ({})
        CROSS JOIN tallies ON (camera, place, direction, label) = (column3, column4, column5, column6)
        LEFT JOIN tally_days ON (day, tally) = (column2, id)""",
        [(place, day, *tally) for place, (tally, day) in enumerate(added)],
    )
    sums, rows = list(added.values()), []
    for place, day, tally_id, earlier in (row for each in found for row in json.loads(each.fetchone()[0])):
        if earlier:
            sums[place] += np.frombuffer(bytes.fromhex(earlier), QUARTER_DTYPE)
        rows.append((day, tally_id, sums[place].tobytes()))
    _execute(database, "REPLACE INTO tally_days {}", rows)


def _put_rows(
    database: sqlite3.Connection, table: str, key: str, rows: Mapping[str, tuple[Any, ...] | None]
) -> None:
    _execute(
        database, f"DELETE FROM {table} WHERE {key} IN ({{}})", [(name,) for name in rows if not rows[name]]
    )
    _execute(database, f"REPLACE INTO {table} {{}}", [(name, *row) for name, row in rows.items() if row])


def _execute(
    database: sqlite3.Connection, statement: str, rows: Sequence[tuple[Any, ...]]
) -> list[sqlite3.Cursor]:
    """With the rows as VALUES in place of its {}."""
    parts = [rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE)]
    return [
        database.execute(
            statement.format("VALUES " + ",".join([f"({','.join('?' * len(part[0]))})"] * len(part))),
            [value for row in part for value in row],
        )
        for part in parts
    ]
