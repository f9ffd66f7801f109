"""A shell command that serves a repository with no Boxwright process around it."""

import secrets
import shlex
import sys

from boxwright.cache import cache_root, digest
from boxwright_tools.repository.reading import list_servable, list_strays
from boxwright_tools.server.arguments import load_only, plain_arguments
from boxwright_tools.server.guard.library import guard_environment
from boxwright_tools.server.installation import assemble_backends, find_triton
from boxwright_tools.server.proxy.process import ENDPOINTS
from boxwright_tools.server.settings import Settings


def plain_command(settings: Settings) -> str:
    """The backend directory that it names is made in the cache, one for each Triton and Python."""
    triton = find_triton()
    backends = cache_root().resolve() / "backends" / digest(str(triton.executable), sys.prefix)
    assemble_backends(triton, backends)
    environment = triton.environment() | guard_environment(backends)
    variables = [f"{name}={value}" for name, value in environment.items()]
    # There is no proxy here to protect an old Triton's HTTP server.
    local_ports = {name: settings.endpoints[name][1] for name in ENDPOINTS if not triton.is_mended}
    arguments = plain_arguments(settings, backends, secrets.token_hex(16), local_ports)
    if list_strays(settings.repo):
        arguments += load_only(settings.repo, list_servable(settings.repo))
    return shlex.join(["env", *variables, str(triton.executable), *arguments, *settings.triton_args])
