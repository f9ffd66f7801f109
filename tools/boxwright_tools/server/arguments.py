"""Every option that we give `tritonserver`."""

import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from boxwright.cache import CACHE_VARIABLE, digest
from boxwright.cuda.probe import Gpu, find_gpus
from boxwright.manifest import Manifest
from boxwright_client.errors import BoxwrightError
from boxwright_tools.repository.reading import list_servable, readable_manifests, video_models
from boxwright_tools.server.control import KEY_HEADER
from boxwright_tools.server.installation import find_triton
from boxwright_tools.server.memory_needs import pool_options
from boxwright_tools.server.request_size import max_http_bytes
from boxwright_tools.server.settings import LOOPBACK, Settings, Tls

# Options that are there for speed and memory alone. The user's own come after them, and win.
SPEED_OPTIONS = (
    # A pooled gRPC request keeps the memory of the largest that it ever held, and saves no CPU time.
    "--grpc-infer-allocation-pool-size=0",
    # Makes Triton heed the instances' priorities, where it would take them in turn.
    "--rate-limit=execution_count",
)


def plain_arguments(
    settings: Settings, backends: Path, key: str, local_ports: Mapping[str, int] | None = None
) -> list[str]:
    """Enough to serve the repository as it is now. Only requests that carry `key` reach closed routes.

    The endpoints in `local_ports` listen there, on loopback.
    """
    manifests = readable_manifests(settings.repo)
    local = {endpoint: (LOOPBACK, port) for endpoint, port in (local_ports or {}).items()}
    arguments = [
        f"--model-repository={_repository(settings.repo, backends)}",
        f"--backend-directory={backends}",
    ]
    for endpoint, (host, port) in (settings.endpoints | local).items():
        arguments += [f"--{endpoint}-address={host}", f"--{endpoint}-port={port}"]
    all_ours = list(manifests) == list_servable(settings.repo)
    if all_ours:
        # Our configs are complete, and completing one starts a Python process.
        arguments.append("--disable-auto-complete-config")
    return [
        *arguments,
        *_closed_routes(settings, key),
        *_newer_options(settings, manifests.values()),
        *(_tls(settings.tls) if settings.tls else ()),
        *_gpu_options(manifests.values(), all_ours),
        *SPEED_OPTIONS,
    ]


def supervised_arguments(settings: Settings, models: Collection[str], shm_prefix: str) -> list[str]:
    return [
        *load_only(settings.repo, models),
        f"--backend-config=python,shm-region-prefix-name={shm_prefix}",
        f"--exit-on-error={str(settings.must_load_all).lower()}",
        # The models have drained by then, so this is only how long idle HTTP connections hold up the exit.
        "--exit-timeout-secs=3",
        f"--log-info={str(settings.verbose).lower()}",
    ]


def load_only(repo: Path, models: Collection[str]) -> list[str]:
    names = (each for name in models for each in (name, *video_models(repo, name)))
    return ["--model-control-mode=explicit", *(f"--load-model={name}" for name in names)]


def usable_gpus(manifests: Collection[Manifest]) -> list[Gpu]:
    """None for a repository that asks for none. A missing GPU is an error, never a reason to use the CPU."""
    if not any(manifest.serving.device == "gpu" for manifest in manifests):
        return []
    try:
        return find_gpus()
    except BoxwrightError as error:
        raise BoxwrightError(
            f"a model was built for the GPU, but {error}; build it with --device cpu to serve it here"
        ) from error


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


def _closed_routes(settings: Settings, key: str) -> list[str]:
    routes = "model-repository,logging,trace" + ("" if settings.allow_shared_memory else ",shared-memory")
    rule = f"{routes}:{KEY_HEADER}={key}"
    return [f"--http-restricted-api={rule}", f"--grpc-restricted-protocol={rule}"]


def _newer_options(settings: Settings, manifests: Collection[Manifest]) -> list[str]:
    options = {
        "--http-max-input-size": settings.max_http_bytes or max_http_bytes(manifests),
        "--allow-client-shm": str(settings.allow_shared_memory).lower(),
    }
    triton = find_triton()
    return [f"{option}={value}" for option, value in options.items() if triton.has_option(option)]


def _tls(tls: Tls) -> list[str]:
    arguments = [
        "--grpc-use-ssl=true",
        f"--grpc-server-cert={tls.certificate.resolve()}",
        f"--grpc-server-key={tls.key.resolve()}",
    ]
    if tls.client_ca:
        arguments += ["--grpc-use-ssl-mutual=true", f"--grpc-root-cert={tls.client_ca.resolve()}"]
    return arguments


def _gpu_options(manifests: Collection[Manifest], all_ours: bool) -> list[str]:
    gpus = usable_gpus(manifests)
    return [
        *(["--allow-gpu-metrics=false"] if manifests and not gpus else []),
        *(pool_options(gpu.index for gpu in gpus) if all_ours else []),
    ]
