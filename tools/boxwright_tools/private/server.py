"""A server of one model that only this user can reach, and that ends with this process."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from boxwright_tools import repository
from boxwright_tools.console import log
from boxwright_tools.private.cached_build import cached_repository
from boxwright_tools.server.settings import ServerSettings
from boxwright_tools.server.supervisor import Server, running_in_thread

if TYPE_CHECKING:
    from boxwright_tools.building import BuildOptions

_ROUTINE = re.compile(r"loading |ready: |\S+: (loading|serving version \d+)$")


class ModelAddress(NamedTuple):
    url: str
    name: str


@contextmanager
def served_privately(
    source: str, options: "BuildOptions | None" = None, name: str | None = None
) -> Iterator[ModelAddress]:
    """`source` is as for `build`. Other processes of this user may use the address too."""
    repo = cached_repository(source, options, name)
    (name,) = repository.list_models(repo)
    with running_in_thread(Server(ServerSettings(repo, is_private=True), _say), drain=False) as server:
        yield ModelAddress(server.grpc_url, name)


def _say(line: str) -> None:
    """A fault is worth telling, and so is an engine's build, which takes minutes."""
    if not _ROUTINE.match(line):
        log.print(line)
