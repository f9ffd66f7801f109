"""Every option that we give `tritonserver`, and the shell command that runs it without `serve`."""

import os
import re
import shlex
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from boxwright.cache import CACHE_VARIABLE, cache_root, digest
from boxwright.cuda.probe import Gpu, find_gpus
from boxwright.manifest import Manifest
from boxwright.sizing import CPU_WARM_UP_VARIABLE
from boxwright_client.errors import BoxwrightError
from boxwright_tools.repository.contents import list_servable, list_strays, readable_manifests, video_models
from boxwright_tools.server.guard.library import guard_environment
from boxwright_tools.server.installation import assemble_backends, find_triton
from boxwright_tools.server.launcher import PRIVATE_FILES, launcher_command
from boxwright_tools.server.memory_needs import max_http_bytes, pool_options
from boxwright_tools.server.run_folder import RunFolder
from boxwright_tools.server.settings import HTTP_ENDPOINTS, KEY_HEADER, LOOPBACK, ServerSettings, ServerTls

# Options that are there for speed and memory alone. The user's own come after them, and win.
SPEED_OPTIONS = (
    # A pooled gRPC request keeps the memory of the largest that it ever held, and saves no CPU time.
    "--grpc-infer-allocation-pool-size=0",
    # Makes Triton heed the instances' priorities, where it would take them in turn.
    "--rate-limit=execution_count",
)
# Local users can read a command line, so it names a header that no request can have: one with a colon.
_IMPOSSIBLE_HEADER = "closed:always=1"


def plain_arguments(settings: ServerSettings, backends: Path) -> list[str]:
    """The arguments for a Triton without `serve`. Nothing can open its closed routes."""
    endpoints = settings.endpoints
    if not find_triton().is_mended:  # there is no proxy here to protect its HTTP server
        endpoints |= {name: (LOOPBACK, endpoints[name][1]) for name in HTTP_ENDPOINTS}
    return [
        *_shared_arguments(settings, backends),
        *(option for name, address in endpoints.items() for option in _listen(name, *address)),
        f"--http-restricted-api={_rule(settings, _IMPOSSIBLE_HEADER)}",
    ]


def supervised_arguments(
    settings: ServerSettings, folder: RunFolder, models: Collection[str], shm_prefix: str, http_key: str
) -> list[str]:
    """The arguments under `serve`. Others can read `http_key`, but it works only on a private socket."""
    return [
        *_shared_arguments(settings, folder.backends),
        f"--model-repository={folder.earlier_steps}",
        *_listen("grpc", *(folder.grpc_endpoint if settings.is_private else settings.endpoints["grpc"])),
        *(f"--{name}-address=unix:{folder.socket(name)}" for name in HTTP_ENDPOINTS),
        f"--http-restricted-api={_rule(settings, f'{KEY_HEADER}={http_key}')}",
        *load_only(settings.repo, models),
        f"--backend-config=python,shm-region-prefix-name={shm_prefix}",
        f"--exit-on-error={str(settings.must_load_all).lower()}",
        # Strict readiness never forgets a failed load. The folder's ready file takes its place.
        "--strict-readiness=false",
        # The models have drained by then, so this is only how long idle HTTP connections hold up the exit.
        "--exit-timeout-secs=3",
        f"--log-info={str(settings.verbose).lower()}",
    ]


def supervised_environment(settings: ServerSettings, folder: RunFolder, grpc_key: str) -> dict[str, str]:
    """The variables that guard/supervision.c reads, and a private server's runner."""
    return {
        "BOXWRIGHT_CLOSED_RULE": _rule(settings, _IMPOSSIBLE_HEADER),
        "BOXWRIGHT_KEYED_RULE": _rule(settings, f"{KEY_HEADER}={grpc_key}"),
        "BOXWRIGHT_READY_FILE": str(folder.ready_file),
        **({CPU_WARM_UP_VARIABLE: "off"} if settings.is_private else {}),
    }


def load_only(repo: Path, models: Collection[str]) -> list[str]:
    names = (each for name in models for each in (name, *video_models(repo, name)))
    return ["--model-control-mode=explicit", *(f"--load-model={name}" for name in names)]


def usable_gpus(manifests: Collection[Manifest]) -> list[Gpu]:
    """The GPUs, if any model needs one. A missing GPU is an error, never a reason to use the CPU."""
    if not any(manifest.serving.device == "gpu" for manifest in manifests):
        return []
    try:
        return find_gpus()
    except BoxwrightError as error:
        raise BoxwrightError(
            f"a model was built for the GPU, but {error}; build it with --device cpu to serve it here"
        ) from error


def gpus_in_use(manifests: Collection[Manifest]) -> list[Gpu]:
    """As `usable_gpus`, but a missing GPU is left for each model to report when it loads."""
    with suppress(BoxwrightError):
        return usable_gpus(manifests)
    return []


def _shared_arguments(settings: ServerSettings, backends: Path) -> list[str]:
    manifests = readable_manifests(settings.repo)
    arguments = [
        f"--model-repository={_repository(settings.repo, backends)}",
        f"--backend-directory={backends}",
    ]
    all_ours = list(manifests) == list_servable(settings.repo)
    if all_ours:
        # Our configs are complete, and completing one starts a Python process.
        arguments.append("--disable-auto-complete-config")
    return [
        *arguments,
        f"--grpc-restricted-protocol={_rule(settings, _IMPOSSIBLE_HEADER)}",
        *_newer_options(settings, manifests.values()),
        *(_tls(settings.tls) if settings.tls else ()),
        *_gpu_options(manifests.values(), all_ours),
        *SPEED_OPTIONS,
    ]


def _repository(repo: Path, backends: Path) -> Path:
    """Triton puts paths into a shell command unquoted, so an awkward one is reached through a plain link."""
    if not _is_plain(backends):
        raise BoxwrightError(
            f"Triton cannot run a backend from {backends}: set TMPDIR and {CACHE_VARIABLE} to folders "
            "with no spaces or quotes in their paths"
        )
    repo = repo.resolve()
    if _is_plain(repo):
        return repo
    link = backends / f"repository-{digest(os.fsencode(repo))}"
    with suppress(FileExistsError):
        link.symlink_to(repo)
    return link


def _is_plain(path: Path) -> bool:
    return re.fullmatch(r"[\w@%+=:,./-]+", str(path)) is not None


def _listen(endpoint: str, host: str, port: int) -> list[str]:
    return [f"--{endpoint}-address={host}", f"--{endpoint}-port={port}"]


def _rule(settings: ServerSettings, header: str) -> str:
    """Closes the routes that could do harm to every request that lacks the header."""
    routes = "model-repository,logging,trace" + ("" if settings.allow_shared_memory else ",shared-memory")
    return f"{routes}:{header}"


def _newer_options(settings: ServerSettings, manifests: Collection[Manifest]) -> list[str]:
    options = {
        "--http-max-input-size": settings.max_http_bytes or max_http_bytes(manifests),
        "--allow-client-shm": str(settings.allow_shared_memory).lower(),
    }
    triton = find_triton()
    return [f"{option}={value}" for option, value in options.items() if triton.has_option(option)]


def _tls(tls: ServerTls) -> list[str]:
    arguments = [
        "--grpc-use-ssl=true",
        f"--grpc-server-cert={tls.certificate.resolve()}",
        f"--grpc-server-key={tls.key.resolve()}",
    ]
    if tls.client_ca:
        arguments += ["--grpc-use-ssl-mutual=true", f"--grpc-root-cert={tls.client_ca.resolve()}"]
    return arguments


def _gpu_options(manifests: Collection[Manifest], all_ours: bool) -> list[str]:
    gpus = gpus_in_use(manifests)
    return [
        *(["--allow-gpu-metrics=false"] if manifests and not gpus else []),
        *(pool_options(gpu.index for gpu in gpus) if all_ours else []),
    ]


def plain_command(settings: ServerSettings) -> str:
    """The shell command for a Triton without `serve`. Its backend directory is made in the cache."""
    triton = find_triton()
    usable_gpus(readable_manifests(settings.repo).values())  # a plain Triton would not start without them
    backends = cache_root().resolve() / "backends" / digest(str(triton.executable), sys.prefix)
    assemble_backends(triton, backends)
    environment = triton.environment() | guard_environment(backends)
    variables = [f"{name}={value}" for name, value in environment.items()]
    arguments = plain_arguments(settings, backends)
    if list_strays(settings.repo):
        arguments += load_only(settings.repo, list_servable(settings.repo))
    program = [*launcher_command(PRIVATE_FILES), str(triton.executable)]
    return shlex.join(["env", *variables, *program, *arguments, *settings.triton_args])
