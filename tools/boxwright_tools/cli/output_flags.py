"""The options that name what a command writes. Light enough to import for `--help`."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

from boxwright_tools.outputs import STDOUT

_URL = re.compile(r"\s*([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
_SENDING_LINES = "Write to stdout with -, and pipe that to"
_RESTREAMING = (
    "Annotated video goes to a file. To stream it, make a pipe with `mkfifo live.mkv`, "
    "pass -o live.mkv, and run `ffmpeg -i live.mkv` with the address as its output"
)
_ADVICE_BY_SCHEME = {
    "file": "Give the path alone",
    **dict.fromkeys(("mqtt", "mqtts"), f"{_SENDING_LINES} `mosquitto_pub -l -h HOST -t TOPIC`"),
    **dict.fromkeys(("http", "https"), f"{_SENDING_LINES} a program that posts each line"),
    **dict.fromkeys(("rtsp", "rtsps", "rtmp", "rtmps", "srt", "udp"), _RESTREAMING),
}


def file_or_stdout(word: str | Path) -> Path:
    """An option's `parser`. It needs the word as typed: as a path, ./- is the same as -."""
    return STDOUT if word == "-" else _path(word, _ADVICE_BY_SCHEME)


def local_path(word: str | Path) -> Path:
    """The `parser` for what cannot go to stdout, such as a folder."""
    if word == "-":
        raise typer.BadParameter("this cannot go to stdout; give a path, or ./- for one of that name")
    return _path(word, {"file": _ADVICE_BY_SCHEME["file"]})


def _path(word: str | Path, advice_by_scheme: dict[str, str]) -> Path:
    if word == "":
        raise typer.BadParameter("it is empty; give a path")
    if url := _URL.match(str(word)):
        # The rest may hold a password.
        scheme = url[1].lower()
        advice = advice_by_scheme.get(scheme, "Write to this machine, and copy the result from there")
        raise typer.BadParameter(f"it takes a path, and not a URL ({scheme}://). {advice}")
    # The shell leaves the ~ of --flag=~/name as it is.
    return Path(os.path.expanduser(word))  # noqa: PTH111 (it never raises)


Plot = Annotated[
    Path | None,
    typer.Option(parser=local_path, metavar="FILE", help="Write a plot to this PNG, SVG or PDF file."),
]
