"""Starting, watching and checking the real `tritonserver`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from boxwright_tools.server.supervisor import Server, running_server

__all__ = ["Server", "running_server"]


def __getattr__(name: str) -> object:
    """Imported on first use, because a container runs `health_check` often, and it needs none of this."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from boxwright_tools.server import supervisor

    return getattr(supervisor, name)
