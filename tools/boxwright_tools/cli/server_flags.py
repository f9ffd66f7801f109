"""The flags that say which repository to serve, on what and where. Light enough to import for `--help`."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from boxwright_tools.cli.output_flags import local_path

DEFAULT_REPO = Path("model_repository")


class DeviceName(str, Enum):
    auto = "auto"
    cpu = "cpu"
    gpu = "gpu"


Repo = Annotated[Path, typer.Option(parser=local_path, metavar="DIR", help="The model repository.")]
Port = Annotated[int, typer.Option(min=1, max=65535)]
