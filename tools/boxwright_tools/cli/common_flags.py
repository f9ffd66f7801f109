"""Flags that several commands share: where they write, and what they serve. It is quick to import."""

import os
import re
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from boxwright_tools.outputs import STDOUT

_URL = re.compile(r"\s*([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
_SENDING_LINES = "`boxwright watch` delivers events. Or write to stdout with -, and pipe that to"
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
DEFAULT_REPO = Path("model_repository")


def file_or_stdout(word: str | Path) -> Path:
    """Parses a file's name, or - for stdout. It needs the word as typed, since as a path ./- equals -."""
    return STDOUT if word == "-" else _path(word, _ADVICE_BY_SCHEME)


def local_path(word: str | Path) -> Path:
    """Parses the name of something that cannot go to stdout, such as a folder."""
    if word == "-":
        raise typer.BadParameter("this cannot go to stdout; give a path, or ./- for one of that name")
    return _path(word, {"file": _ADVICE_BY_SCHEME["file"]})


def _path(word: str | Path, advice_by_scheme: dict[str, str]) -> Path:
    if word == "":
        raise typer.BadParameter("it is empty; give a path")
    if url := _URL.match(str(word)):
        # Only the scheme is quoted, because the rest may hold a password.
        scheme = url[1].lower()
        advice = advice_by_scheme.get(scheme, "Write to this machine, and copy the result from there")
        raise typer.BadParameter(f"it takes a path, and not a URL ({scheme}://). {advice}")
    # The shell leaves the ~ of --flag=~/name as it is.
    return Path(os.path.expanduser(word))  # noqa: PTH111 (it never raises)


class DeviceName(str, Enum):
    auto = "auto"
    cpu = "cpu"
    gpu = "gpu"


Repo = Annotated[Path, typer.Option(parser=local_path, metavar="DIR", help="The model repository.")]
DEFAULT_STATE = Path("~/.local/state/boxwright/watch")
State = Annotated[
    Path,
    typer.Option(
        parser=local_path, metavar="DIR", envvar="BOXWRIGHT_STATE", help="The folder of the cameras' history."
    ),
]
Port = Annotated[int, typer.Option(min=1, max=65535)]
Plot = Annotated[
    Path | None,
    typer.Option(parser=local_path, metavar="FILE", help="Write a plot to this PNG, SVG or PDF file."),
]
SampleImages = Annotated[Path, typer.Option(help="A folder of images like those that it will be sent.")]
