"""Deletes old events, snapshots and clips, by age and by size. Counts stay."""

import math
import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

from boxwright_tools.cameras.settings import Keep
from boxwright_tools.cameras.state_folder import HOUR_FOLDER, StateFolder

# Few enough that a new event waits only milliseconds behind them.
_EVENTS_AT_ONCE = 500
_LOOK_S = 1.0
_HOUR_S = 3600
_SETTLED_S = 120  # after its hour's end, a folder gets no more files


class Retention:
    """When the two together are too large, events keep up to half of the room: they are far smaller."""

    def __init__(self, folder: StateFolder, keep: Callable[[], Keep]) -> None:
        self._folder, self._keep = folder, keep
        self._database_bytes = self._media_bytes = 0
        self._next_look = 0.0
        self._settled_bytes: dict[Path, int] = {}

    def trim_events(self, database: sqlite3.Connection) -> bool:
        """Deletes a few of the oldest, if they must go. Returns whether more must."""
        if time.monotonic() < self._next_look:
            return False
        keep = self._keep()
        (self._database_bytes,) = database.execute(
            """SELECT (page_count - freelist_count) * page_size
            FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
        ).fetchone()
        is_too_large = self._database_bytes > keep.bytes - min(self._media_bytes, keep.bytes / 2)
        cutoff = math.inf if is_too_large else time.time() - keep.seconds
        count, doomed = database.execute(
            """SELECT count(*), json_group_array(number)
            FROM (SELECT number, clock FROM events ORDER BY number LIMIT ?) WHERE clock < ?""",
            (_EVENTS_AT_ONCE, cutoff),
        ).fetchone()
        if count:
            with database:
                for table in ("events", "event_words"):
                    database.execute(
                        f"DELETE FROM {table} WHERE rowid IN (SELECT value FROM json_each(?))", (doomed,)
                    )
            database.executescript("PRAGMA incremental_vacuum")
        has_more: bool = count == _EVENTS_AT_ONCE
        self._next_look = 0 if has_more else time.monotonic() + _LOOK_S
        return has_more

    def trim_media(self) -> None:
        keep, now = self._keep(), time.time()
        hours = {path: start for path in sorted(self._folder.media.glob("*")) if (start := _start_of(path))}
        sizes = {
            hour: self._settled_bytes.get(hour) or sum(size for _, size, _ in _files(hour)) for hour in hours
        }
        excess = sum(sizes.values()) - keep.bytes + min(self._database_bytes, keep.bytes / 2)
        for hour, start in hours.items():
            if excess <= 0 and start > now - keep.seconds:
                break
            for path, size, written_at in _files(hour):
                if excess > 0 or written_at < now - keep.seconds:
                    Path(path).unlink(missing_ok=True)
                    excess, sizes[hour] = excess - size, sizes[hour] - size
            if start + _HOUR_S + _SETTLED_S < now and not _files(hour):
                hour.rmdir()
        self._media_bytes = sum(sizes.values())
        self._settled_bytes = {
            hour: sizes[hour] for hour, start in hours.items() if start + _HOUR_S + _SETTLED_S < now
        }


def _start_of(hour: Path) -> float | None:
    """None for a folder that is not ours."""
    try:
        return datetime.strptime(hour.name, HOUR_FOLDER).replace(tzinfo=timezone.utc).timestamp()
    except ValueError:
        return None


def _files(hour: Path) -> list[tuple[str, int, float]]:
    """Each one's path, size and time, the oldest first."""
    found = []
    with suppress(FileNotFoundError), os.scandir(hour) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):  # a draft that has been renamed
                status = entry.stat()
                found.append((entry.path, status.st_size, status.st_mtime))
    return sorted(found, key=lambda file: file[2])
