"""Stored counts by the local hour or day, with the time for which each place was really watched."""

import csv
import io
import itertools
import re
import sqlite3
import time
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from datetime import datetime, timedelta, tzinfo
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from boxwright_client.errors import InvalidInputError
from boxwright_tools.cameras.state_folder import QUARTER_DTYPE, QUARTER_S, QUARTERS_A_DAY, WATCHED

Period = Literal["hour", "day"]
CountRow = dict[str, Any]
COLUMNS = ("start", "camera", "place", "direction", "label", "count", "watched_seconds")

_SECONDS_BY_UNIT = {"m": 60, "h": 3600, "d": 86400}
_DAYS_AGO = {"today": 0, "yesterday": 1}
_LONGEST_DAY = 26 * 4  # in quarters
_MOST_CELLS = 20_000_000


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


def read_counts(
    database: sqlite3.Connection,
    by: Period,
    since: float | None = None,
    until: float | None = None,
    cameras: Collection[str] = (),
    zone: tzinfo | None = None,
) -> list[CountRow]:
    """Of each whole period that reaches between `since` and `until`. One with no counts has a row of 0."""
    if since is not None and until is not None and since > until:
        raise InvalidInputError("`since` is later than `until`")
    database.execute("BEGIN")  # both tables are read as of one moment
    with database:
        query = "SELECT id, camera, place, direction, label, first_quarter, last_quarter FROM tallies"
        tallies = [
            row
            for row in database.execute(f"{query} ORDER BY 2, 3, 4, 5")
            if not cameras or row[1] in cameras
        ]
        if not tallies:
            return []
        first, last = min(row[5] for row in tallies), max(row[6] for row in tallies)
        first = first if since is None else max(first, int(since // QUARTER_S))
        last = last if until is None else min(last, -int(-until // QUARTER_S) - 1)
        if first > last:
            return []
        starts, edges = _periods(by, first, last, zone)
        if len(tallies) * len(starts) > _MOST_CELLS:
            raise InvalidInputError("that is too much to list at once: give a later `since`, or count by day")
        sums = _sums(database, [row[0] for row in tallies], edges)
    rows: list[list[CountRow]] = [[] for _ in starts]
    places = defaultdict(list)
    for tally, amounts in zip(tallies, sums.tolist(), strict=True):
        places[tally[1:4]].append((*tally[4:], amounts))
    for (camera, place, direction), labelled in places.items():
        watched = next((each[3] for each in labelled if each[0] == WATCHED), [0.0] * len(starts))
        counted = [(label, amounts) for label, _, _, amounts in labelled if label != WATCHED]
        life = min(each[1] for each in labelled), max(each[2] for each in labelled)
        born, gone = np.searchsorted(edges, life, "right").tolist()
        for period in range(max(born - 1, 0), min(gone, len(starts))):
            start, seconds = starts[period], round(watched[period], 1)
            found = [(label, int(amounts[period])) for label, amounts in counted if amounts[period]]
            rows[period] += [
                {
                    "start": start,
                    "camera": camera,
                    "place": place,
                    "direction": direction,
                    "label": label,
                    "count": count,
                    "watched_seconds": seconds,
                }
                for label, count in found or [(None, 0)]
            ]
    return list(itertools.chain.from_iterable(rows))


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

    quarters = range(first - _LONGEST_DAY, last + _LONGEST_DAY + 1)
    edges = [next(group) for _, group in itertools.groupby(quarters, period)]
    edges = edges[np.searchsorted(edges, first, "right") - 1 : np.searchsorted(edges, last, "right") + 1]
    return [local(edge).isoformat() for edge in edges[:-1]], edges


def _sums(database: sqlite3.Connection, ids: list[int], edges: list[int]) -> NDArray[np.float64]:
    """[tallies, periods]"""
    sums = np.zeros((len(ids), len(edges) - 1))
    places = {tally: place for place, tally in enumerate(ids)}
    query = f"SELECT tally, quarters FROM tally_days WHERE day = ? AND tally IN ({','.join(map(str, ids))})"
    for day in range(edges[0] // QUARTERS_A_DAY, (edges[-1] - 1) // QUARTERS_A_DAY + 1):
        if not (rows := database.execute(query, (day,)).fetchall()):
            continue
        tallies, blobs = zip(*rows, strict=True)
        amounts = np.frombuffer(b"".join(blobs), QUARTER_DTYPE).reshape(-1, QUARTERS_A_DAY)
        periods = np.searchsorted(edges, day * QUARTERS_A_DAY + np.arange(QUARTERS_A_DAY), "right") - 1
        periods, cuts = np.unique(periods, return_index=True)
        wanted = (periods >= 0) & (periods < sums.shape[1])
        added = np.add.reduceat(amounts, cuts, axis=1, dtype=np.float64)[:, wanted]
        sums[np.ix_([places[tally] for tally in tallies], periods[wanted])] += added
    return sums
