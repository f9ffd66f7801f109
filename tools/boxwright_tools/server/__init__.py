"""Running the real `tritonserver` on a repository, and keeping it well."""

from boxwright_tools.server.supervisor import Server, running_server

__all__ = ["Server", "running_server"]
