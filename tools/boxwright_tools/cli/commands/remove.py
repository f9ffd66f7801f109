from typing import Annotated

import typer

from boxwright_tools.cli.common_flags import DEFAULT_REPO, Repo
from boxwright_tools.console import out


def command(name: Annotated[str, typer.Argument(help="The model.")], repo: Repo = DEFAULT_REPO) -> None:
    """Delete a model with all its versions. A running `serve` first finishes its requests and unloads it."""
    from boxwright_tools.repository.changes import remove_model

    remove_model(repo, name)
    out.print(f"Removed {name} from {repo}.")
