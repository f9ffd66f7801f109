import json
from contextlib import closing
from enum import Enum
from typing import Annotated

import typer

from boxwright_client.errors import InvalidInputError
from boxwright_tools.cli.client_flags import as_bad_parameter
from boxwright_tools.cli.common_flags import DEFAULT_STATE, State
from boxwright_tools.console import log, markdown_table, out, write_stdout

_TIMES = "2027-03-28, '2027-03-28 09:00', today, yesterday, 24h or 7d"


class PeriodName(str, Enum):
    hour = "hour"
    day = "day"


def command(
    state: State = DEFAULT_STATE,
    by: Annotated[PeriodName, typer.Option(help="In local time.")] = PeriodName.hour,
    since: Annotated[str | None, typer.Option(metavar="TIME", help=f"As in {_TIMES}.")] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="The first time to leave out.")] = None,
    camera: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this one. Repeatable.")
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Print what `watch` has counted, whether or not it is running."""
    from boxwright_tools.cameras import counts
    from boxwright_tools.cameras.state_folder import StateFolder

    if as_csv and as_json:
        raise typer.BadParameter("give either --csv or --json")
    with as_bad_parameter(InvalidInputError):
        start, end = (None if each is None else counts.parse_time(each) for each in (since, until))
    folder = StateFolder(state)
    with closing(folder.connect()) as database, folder.naming_failures():
        listed = counts.counts_as_json(
            database, "day" if by is PeriodName.day else "hour", start, end, camera or ()
        )
    if as_json:
        write_stdout(listed)
    elif as_csv:
        write_stdout(counts.as_csv(json.loads(listed)).encode())
    elif rows := json.loads(listed):
        out.print(markdown_table([counts.in_words(row) for row in rows]))
    else:
        log.print("no line or zone was watched then")
