"""The flags that say which repository to serve, on what and where. Light enough to import for `--help`."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

DEFAULT_REPO = Path("model_repository")


class DeviceName(str, Enum):
    auto = "auto"
    cpu = "cpu"
    gpu = "gpu"


Repo = Annotated[Path, typer.Option(help="The model repository.")]
Port = Annotated[int, typer.Option(min=1, max=65535)]
