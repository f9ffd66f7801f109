"""The folder in which `watch` keeps its history, snapshots and clips. Every later release must read it."""

import fcntl
import os
import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Literal

from boxwright.atomic_files import replacing
from boxwright_client.errors import BoxwrightError

FORMAT = 1
# Every time zone is a whole number of quarter hours from UTC, so counts by the quarter suit any of them.
QUARTER_S, QUARTERS_A_DAY = 900, 96
QUARTER_DTYPE = "<f4"
# The label under which a tally holds the seconds for which its place was watched.
WATCHED = ""
HOUR_FOLDER = "%Y-%m-%dT%HZ"

_SCHEMA = f"""
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA journal_mode = WAL;
BEGIN;
-- Each combination of the things that events are filtered by, so that one index serves every filter.
CREATE TABLE topics (
    id INTEGER PRIMARY KEY, camera TEXT, kind TEXT, place TEXT, label TEXT,
    UNIQUE (camera, kind, place, label)
);
CREATE TABLE events (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE, topic INTEGER, clock REAL, json TEXT
);
CREATE INDEX events_by_topic ON events (topic, clock);
CREATE VIRTUAL TABLE event_words USING fts5 (words, tokenize = trigram);  -- its rowid is the event's number
CREATE TABLE tallies (
    id INTEGER PRIMARY KEY, camera TEXT, place TEXT, direction TEXT, label TEXT,
    total REAL, first_quarter INTEGER, last_quarter INTEGER,
    UNIQUE (camera, place, direction, label)
);
-- A UTC day's 96 amounts are one row, so that a month of a hundred cameras is quick to read.
CREATE TABLE tally_days (day INTEGER, tally INTEGER, quarters BLOB, PRIMARY KEY (day, tally)) WITHOUT ROWID;
CREATE TABLE cameras (
    name TEXT PRIMARY KEY, width INTEGER, height INTEGER, last_track_id INTEGER, online_at REAL
) WITHOUT ROWID;
-- Who was in view. `record` is JSON, and only the code with this fingerprint reads `objects`.
CREATE TABLE checkpoints (camera TEXT PRIMARY KEY, fingerprint TEXT, record BLOB, objects BLOB);
CREATE TABLE deliveries (receiver TEXT PRIMARY KEY, last_number INTEGER, retained_topics TEXT);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.database, self.media = self.path / "history.sqlite", self.path / "media"

    @contextmanager
    def held(self) -> Iterator[None]:
        """Makes the folder if need be, and keeps any other `watch` out of it."""
        self.path.mkdir(parents=True, exist_ok=True)
        # A folder that holds other things may be shared on purpose. Our own files are private anyway.
        if not any(self.path.iterdir()):
            with suppress(PermissionError):
                self.path.chmod(0o700)
        with (self.path / "lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BoxwrightError(
                    f"another `watch` is using {self.path}: give each its own --state"
                ) from None
            with self.naming_failures(), closing(sqlite3.connect(self.database)) as database:
                if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
                    database.executescript(_SCHEMA)
                # If a writer closed last, it would delete SQLite's side files, which a full disk has no room
                # to make again. A reader leaves them.
                reader = self.connect()
            with closing(reader):
                yield

    def connect(self, mode: Literal["ro", "rw"] = "ro") -> sqlite3.Connection:
        """For one thread at a time."""
        if not self.database.exists():
            raise BoxwrightError(f"{self.path} holds no history: pass the --state that `watch` was given")
        with self.naming_failures():
            database = sqlite3.connect(
                f"{self.database.as_uri()}?mode={mode}", uri=True, check_same_thread=False
            )
            (version,) = database.execute("PRAGMA user_version").fetchone()
        if version != FORMAT:
            database.close()
            raise BoxwrightError(
                f"{self.database} has format {version}, and this Boxwright reads {FORMAT}: "
                "upgrade Boxwright, or give another --state"
            )
        return database

    @contextmanager
    def naming_failures(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            advice = "" if self.has_room_for_media() else ". The disk is full or almost so: make room on it"
            raise BoxwrightError(f"cannot use {self.database}: {error}{advice}") from error

    def api_key(self) -> str:
        """It is made once, so that a bookmarked link outlasts a restart."""
        path = self.path / "api-key"
        if not (path.exists() and path.read_text().strip()):
            with replacing(path) as draft:
                draft.write_text(secrets.token_urlsafe(24) + "\n")
        return path.read_text().strip()

    def media_file(self, event_id: str, suffix: Literal[".jpg", ".mp4"]) -> Path:
        hour = datetime.fromtimestamp(made_at(event_id), timezone.utc).strftime(HOUR_FOLDER)
        return self.media / hour / (event_id + suffix)

    def has_room_for_media(self) -> bool:
        """The last of the disk is left to the events."""
        disk = os.statvfs(self.path)
        return disk.f_bavail * disk.f_frsize > min(256e6, disk.f_blocks * disk.f_frsize / 20)


def made_at(event_id: str) -> float:
    """An event's id starts with the millisecond at which it was made."""
    return int(event_id[:11], 16) / 1000
