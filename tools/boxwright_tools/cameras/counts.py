"""Stored counts by the local hour or day, with the time for which each place was really watched."""

import bisect
import csv
import io
import itertools
import re
import sqlite3
import time
from collections.abc import Collection, Hashable, Sequence
from datetime import datetime, timedelta, tzinfo
from typing import Any, Literal, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from boxwright_client.errors import InvalidInputError
from boxwright_tools.cameras.state_folder import QUARTER_DTYPE, QUARTER_S, QUARTERS_A_DAY, WATCHED

Period = Literal["hour", "day"]
CountRow = dict[str, Any]
COLUMNS = ("start", "camera", "place", "direction", "label", "count", "watched_seconds")

_SECONDS_BY_UNIT = {"m": 60, "h": 3600, "d": 86400}
_DAYS_AGO = {"today": 0, "yesterday": 1}
_MOST_QUARTERS = {"hour": 4, "day": 26 * 4}
_MOST_CELLS = 5_000_000


class _Tally(NamedTuple):
    id: int
    camera: str
    place: str
    direction: str
    label: str
    first_quarter: int
    last_quarter: int


def parse_time(text: str, zone: tzinfo | None = None) -> float:
    """As Unix time. One with no offset is in `zone`, which is by default this machine's."""
    word = text.strip().lower()
    if ago := re.fullmatch(r"(\d{1,6}) ?([mhd])", word):
        return time.time() - int(ago[1]) * _SECONDS_BY_UNIT[ago[2]]
    if word in _DAYS_AGO:
        word = (datetime.now(zone).date() - timedelta(_DAYS_AGO[word])).isoformat()
    # A + that was not escaped in an address arrives as a space.
    word = re.sub(r"(:\d\d(?:\.\d+)?) (\d\d:\d\d)$", r"\1+\2", word.upper().replace("Z", "+00:00"))
    try:
        moment = datetime.fromisoformat(word)
        return moment.replace(tzinfo=moment.tzinfo or zone).timestamp()
    except (ValueError, OverflowError, OSError):
        raise InvalidInputError(
            f"{text!r:.60} is not a time: write 2027-03-28, '2027-03-28 09:00', today, yesterday, 24h or 7d"
        ) from None


def counts_as_json(
    database: sqlite3.Connection,
    by: Period,
    since: float | None = None,
    until: float | None = None,
    cameras: Collection[str] = (),
    zone: tzinfo | None = None,
) -> bytes:
    """The `CountRow`s of each whole period that reaches between `since` and `until`."""
    if since is not None and until is not None and since > until:
        raise InvalidInputError("`since` is later than `until`")
    database.execute("BEGIN")  # both tables are read as of one moment
    with database:
        stored = database.execute(f"SELECT {', '.join(_Tally._fields)} FROM tallies ORDER BY 2, 3, 4, 5")
        tallies = [each for each in map(_Tally._make, stored) if not cameras or each.camera in cameras]
        if not tallies:
            return b"[]\n"
        first, last = min(each.first_quarter for each in tallies), max(each.last_quarter for each in tallies)
        first = first if since is None else max(first, int(since // QUARTER_S))
        last = last if until is None else min(last, -int(-until // QUARTER_S) - 1)
        if first > last:
            return b"[]\n"
        starts, edges = _periods(by, first, last, zone)
        if len(tallies) * len(starts) > _MOST_CELLS:
            raise InvalidInputError("that is too much to list at once: give a later `since`, or count by day")
        sums = _sums(database, [each.id for each in tallies], edges, are_all=not cameras)
    return _listed(tallies, sums, starts, edges)


def _listed(tallies: list[_Tally], sums: NDArray[np.float64], starts: list[str], edges: list[int]) -> bytes:
    """A place's first tally is that of its watched seconds. It stands in for a period with no counts."""
    places = [each[1:4] for each in tallies]
    is_first = np.array([True, *(place != earlier for earlier, place in itertools.pairwise(places))])
    firsts, place_of = np.flatnonzero(is_first), np.cumsum(is_first) - 1
    is_watched = np.array([each.label == WATCHED for each in tallies])[:, None]
    watched, counts = (sums * is_watched)[firsts].round(1), (sums * ~is_watched).astype(int)
    born = np.minimum.reduceat([each.first_quarter for each in tallies], firsts)[:, None]
    gone = np.maximum.reduceat([each.last_quarter for each in tallies], firsts)[:, None]
    is_listed = counts > 0
    is_listed[firsts] |= (
        (born < edges[1:]) & (gone >= edges[:-1]) & ~np.logical_or.reduceat(is_listed, firsts)
    )
    periods, chosen = np.nonzero(is_listed.T)
    if not len(chosen):
        return b"[]\n"
    # Rows are joined from pieces that are each written once. A dict for each would take most of the time.
    heads = [b',{"start":"%b",' % start.encode() for start in starts]
    names = [
        orjson.dumps(dict(zip(COLUMNS[1:5], (*each[1:4], each.label or None), strict=True)))[1:-1]
        + b',"count":'
        for each in tallies
    ]
    pieces = np.empty((len(chosen), 4), object)
    pieces[:, 0], pieces[:, 1] = np.array(heads, object)[periods], np.array(names, object)[chosen]
    pieces[:, 2] = _written(b"%d", counts)[chosen, periods]
    pieces[:, 3] = _written(b',"watched_seconds":%r}', watched)[place_of[chosen], periods]
    pieces[0, 0], pieces[-1, -1] = b"[" + pieces[0, 0][1:], pieces[-1, -1] + b"]\n"
    return b"".join(pieces.ravel().tolist())


def _written(form: bytes, numbers: NDArray[Any]) -> NDArray[np.object_]:
    distinct, places = np.unique(numbers, return_inverse=True)
    texts: NDArray[np.object_] = np.array([form % each for each in distinct.tolist()], object)[places]
    return texts.reshape(numbers.shape)


def in_words(row: CountRow) -> dict[str, str]:
    hours, minutes = divmod(round(row["watched_seconds"] / 60), 60)
    cells = {column: "" if row[column] is None else str(row[column]) for column in COLUMNS[1:-1]}
    start = datetime.fromisoformat(row["start"]).isoformat(" ", "minutes")
    return {"start": start, **cells, "watched": f"{hours} h {minutes:02} min"}


def as_csv(rows: Sequence[CountRow]) -> str:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(COLUMNS)
    writer.writerows([_inert(row[column]) for column in COLUMNS] for row in rows)
    return text.getvalue()


def _inert(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula. Some split cells at semicolons."""
    return re.sub(r"(^|[;\t\r\n])(?=[ \"]*[=+\-@\t\r])", r"\1'", cell) if isinstance(cell, str) else cell


def _periods(by: Period, first: int, last: int, zone: tzinfo | None) -> tuple[list[str], list[int]]:
    """When each starts, in words and as a quarter. The quarters end with the one after the last period."""

    def local(quarter: int) -> datetime:
        return datetime.fromtimestamp(quarter * QUARTER_S, zone).astimezone(zone)

    def period(quarter: int) -> Hashable:
        moment = datetime.fromtimestamp(quarter * QUARTER_S, zone)
        # When the clocks go back, one hour of the day comes twice.
        return moment.date() if by == "day" else (moment.date(), moment.hour, moment.fold)

    def next_start(quarter: int) -> int:
        own, following = period(quarter), range(quarter, quarter + _MOST_QUARTERS[by])
        return quarter + bisect.bisect(following, False, key=lambda each: period(each) != own)

    edges = [first - _MOST_QUARTERS[by]]
    while edges[-1] <= last:
        edges.append(next_start(edges[-1]))
    edges = edges[bisect.bisect(edges, first) - 1 :]
    return [local(edge).isoformat() for edge in edges[:-1]], edges


def _sums(
    database: sqlite3.Connection, ids: list[int], edges: list[int], are_all: bool
) -> NDArray[np.float64]:
    """[tallies, periods]"""
    sums = np.zeros((len(ids), len(edges) - 1))
    places = np.zeros(max(ids) + 1, int)
    places[ids] = range(len(ids))
    # A day comes as one row, since each row would mean a wait for Python's lock.
    query = (
        "SELECT group_concat(tally), CAST(group_concat(quarters, '') AS BLOB) FROM tally_days WHERE day = ?"
    )
    query += "" if are_all else f" AND tally IN ({','.join(map(str, ids))})"
    for day in range(edges[0] // QUARTERS_A_DAY, (edges[-1] - 1) // QUARTERS_A_DAY + 1):
        tallies, quarters = database.execute(query, (day,)).fetchone()
        if tallies is None:
            continue
        amounts = np.frombuffer(quarters, QUARTER_DTYPE).reshape(-1, QUARTERS_A_DAY)
        periods = np.searchsorted(edges, day * QUARTERS_A_DAY + np.arange(QUARTERS_A_DAY), "right") - 1
        periods, cuts = np.unique(periods, return_index=True)
        wanted = (periods >= 0) & (periods < sums.shape[1])
        added = np.add.reduceat(amounts, cuts, axis=1)[:, wanted]
        sums[np.ix_(places[np.fromstring(tallies, int, sep=",")], periods[wanted])] += added
    return sums
