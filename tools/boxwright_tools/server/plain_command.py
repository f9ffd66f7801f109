"""A shell command that serves a repository with no Boxwright process around it."""

import secrets
import shlex
import sys

from boxwright.cache import cache_root, digest
from boxwright_tools.server.arguments import plain_arguments
from boxwright_tools.server.installation import assemble_backends, find_triton
from boxwright_tools.server.settings import Settings


def plain_command(settings: Settings) -> str:
    """The backend directory that it names is made in the cache, one for each Triton and Python."""
    triton = find_triton()
    backends = cache_root().resolve() / "backends" / digest(str(triton.executable), sys.prefix)
    assemble_backends(triton, backends)
    variables = [f"{name}={value}" for name, value in triton.environment().items()]
    arguments = plain_arguments(settings, backends, key=secrets.token_hex(16))
    return shlex.join(["env", *variables, str(triton.executable), *arguments, *settings.triton_args])
