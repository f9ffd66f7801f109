"""Finds stored events: a page of them by a filter, one by its id, or those that have come since another."""

import json
import math
import sqlite3
from collections.abc import Collection
from typing import NamedTuple

from boxwright_client.errors import InvalidInputError
from boxwright_tools.cameras.history import searchable

_TRIGRAM = 3
_LAST_NUMBER = (1 << 63) - 1


class StoredEvent(NamedTuple):
    number: int  # in the order of storing
    id: str
    camera: str
    kind: str
    clock: float
    json: str


class EventFilter(NamedTuple):
    """One that is empty lets everything through."""

    camera: Collection[str] = ()
    kind: Collection[str] = ()
    place: Collection[str] = ()
    label: Collection[str] = ()

    @property
    def condition(self) -> tuple[str, list[str]]:
        """On the table of topics, with its values."""
        given = {column: values for column, values in self._asdict().items() if values}
        terms = [f"{column} IN (SELECT value FROM json_each(?))" for column in given]
        return " AND ".join(terms) or "1", [
            json.dumps([*each], ensure_ascii=False) for each in given.values()
        ]


_COLUMNS = "number, events.id, camera, kind, clock, json"
_WITH_TOPICS = "CROSS JOIN topics ON topics.id = topic"


def page_of_events(
    database: sqlite3.Connection,
    wanted: EventFilter,
    limit: int,
    since: float = -math.inf,
    until: float = math.inf,
    text: str = "",
    before: str | None = None,
) -> tuple[list[StoredEvent], str | None]:
    """The newest first, and the `before` of the next page, if there is one."""
    clock, number = _position(before) if before else (math.inf, _LAST_NUMBER)
    condition, values = wanted.condition
    if text.strip():
        word = searchable(text)
        phrase = f'"{word}"' if len(word) >= _TRIGRAM else f'" {word} "'
        rows = database.execute(
            f"""SELECT {_COLUMNS} FROM event_words CROSS JOIN events ON number = event_words.rowid
            {_WITH_TOPICS}
            WHERE words MATCH ? AND event_words.rowid < ? AND clock >= ? AND clock < ? AND {condition}
            ORDER BY event_words.rowid DESC LIMIT ?""",
            (phrase, number, since, until, *values, limit + 1),
        )
    else:
        # SQLite leaves each topic's stretch of the index as soon as it holds nothing new enough.
        rows = database.execute(
            f"""SELECT {_COLUMNS} FROM (
                SELECT number AS found FROM events INDEXED BY events_by_topic
                WHERE topic IN (SELECT id FROM topics WHERE {condition})
                    AND clock >= ? AND clock <= ? AND +clock < ? AND (+clock < ? OR +number < ?)
                ORDER BY clock DESC, number DESC LIMIT ?
            ) CROSS JOIN events ON number = found {_WITH_TOPICS} ORDER BY clock DESC, number DESC""",
            (*values, since, min(until, clock), until, clock, number, limit + 1),
        )
    events = list(map(StoredEvent._make, rows))
    last = events[limit - 1] if len(events) > limit else None
    return events[:limit], f"{last.clock!r}_{last.number}" if last else None


def events_between(
    database: sqlite3.Connection, wanted: EventFilter, after: int, through: int
) -> list[StoredEvent]:
    """By their numbers, in order."""
    condition, values = wanted.condition
    # As one row, since each row would mean a wait for Python's lock.
    (rows,) = database.execute(
        f"""SELECT json_group_array(json_array({_COLUMNS})) FROM events {_WITH_TOPICS}
        WHERE number > ? AND number <= ? AND {condition}""",
        (after, through, *values),
    ).fetchone()
    return sorted(map(StoredEvent._make, json.loads(rows)))


def find_event(database: sqlite3.Connection, event_id: str) -> StoredEvent | None:
    query = f"SELECT {_COLUMNS} FROM events {_WITH_TOPICS} WHERE events.id = ?"
    row = database.execute(query, (event_id,)).fetchone()
    return StoredEvent._make(row) if row else None


def _position(cursor: str) -> tuple[float, int]:
    clock, _, number = cursor.partition("_")
    try:
        return float(clock), max(0, min(int(number), _LAST_NUMBER))
    except ValueError:
        raise InvalidInputError("before: it must be the `next` of an earlier page") from None
