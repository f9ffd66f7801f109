"""A shell command that serves a repository with no Boxwright process around it."""

import shlex
import sys

from boxwright.cache import cache_root, digest
from boxwright_tools.repository.reading import list_servable, list_strays, readable_manifests
from boxwright_tools.server import private_files
from boxwright_tools.server.arguments import load_only, plain_arguments, usable_gpus
from boxwright_tools.server.guard.library import guard_environment
from boxwright_tools.server.installation import assemble_backends, find_triton
from boxwright_tools.server.settings import Settings


def plain_command(settings: Settings) -> str:
    """The backend directory that it names is made in the cache, one for each Triton and Python."""
    triton = find_triton()
    usable_gpus(readable_manifests(settings.repo).values())  # a plain Triton would not start without them
    backends = cache_root().resolve() / "backends" / digest(str(triton.executable), sys.prefix)
    assemble_backends(triton, backends)
    environment = triton.environment() | guard_environment(backends)
    variables = [f"{name}={value}" for name, value in environment.items()]
    arguments = plain_arguments(settings, backends)
    if list_strays(settings.repo):
        arguments += load_only(settings.repo, list_servable(settings.repo))
    launcher = [sys.executable, "-I", "-S", private_files.__file__]
    return shlex.join(
        ["env", *variables, *launcher, str(triton.executable), *arguments, *settings.triton_args]
    )
