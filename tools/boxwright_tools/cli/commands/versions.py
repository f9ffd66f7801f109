from typing import Annotated

import typer

from boxwright_tools.cli.common_flags import DEFAULT_REPO, Repo
from boxwright_tools.console import out, printable


def command(
    name: Annotated[str, typer.Argument(help="The model.")],
    repo: Repo = DEFAULT_REPO,
    use: Annotated[
        int | None, typer.Option(help="Make this version current. A running `serve` follows.")
    ] = None,
    remove: Annotated[list[int] | None, typer.Option(help="Delete this version's files.")] = None,
) -> None:
    """List a model's versions, with * at the current one; go back to one, or remove one."""
    from boxwright.manifest import read_manifest
    from boxwright_tools.repository import changes, contents

    if use is not None:
        changes.use_version(repo, name, use)
    for version in remove or ():
        changes.remove_version(repo, name, version)
    current = contents.current_version(repo, name)
    for version in contents.list_versions(repo, name):
        manifest = read_manifest(repo / name / str(version))
        serving = manifest.serving
        out.print(
            f"{'*' if version == current else ' '} {version}  {printable(manifest.provenance.source)}  "
            f"{serving.layout}, {serving.device}, {manifest.precision}, batch {serving.max_batch}"
        )
