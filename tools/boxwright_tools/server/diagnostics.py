"""Checks this machine against what a repository needs."""

import math
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import suppress
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from boxwright.cache import CACHE_VARIABLE, GB, cache_root, limit_bytes, used_bytes
from boxwright.cuda.engines import tensorrt_api
from boxwright.cuda.probe import Gpu, UnsupportedGpuError, check_card, describe_cuda, find_gpus
from boxwright.manifest import Manifest
from boxwright.sizing import MIB, cores
from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import Finding
from boxwright_tools.repository.contents import (
    current_folder,
    current_manifests,
    list_strays,
    readable_manifests,
)
from boxwright_tools.server import memory_needs
from boxwright_tools.server.arguments import gpus_in_use
from boxwright_tools.server.guard.library import compile_guard
from boxwright_tools.server.installation import FIRST_MENDED_VERSION, STUB, assemble_backends, find_triton
from boxwright_tools.server.memory_needs import Level
from boxwright_tools.server.run_folder import SHARED_MEMORY
from boxwright_tools.server.settings import ServerSettings, check_ports
from boxwright_tools.server.triton_process import MISSING_LIBRARY

_REPORTED_PACKAGES = re.compile(
    r"(av|boxwright|cuda-bindings|numpy|onnxruntime|pynvvideocodec)$|opencv|nvidia-(cuda-nvrtc|nvjpeg)"
)


def examine(settings: ServerSettings) -> Iterator[Finding]:
    models: dict[str, Manifest] = {}
    try:
        models = current_manifests(settings.repo)
        yield _repository(models)
        for name, reason in list_strays(settings.repo).items():
            yield Finding("warning", "repository", f"{name} is left out, since {reason}")
    except BoxwrightError as error:
        yield Finding("error" if settings.repo.exists() else "warning", "repository", str(error))
    manifests = models.values()
    yield attempt("Triton", _triton)
    with suppress(BoxwrightError):
        yield _exposure(settings)
        yield _guard()
    yield attempt("NumPy", _numpy)
    yield attempt("ports", lambda: _ports(settings))

    # What no model needs is only worth a note.
    level: Level = "error" if any(manifest.serving.device == "gpu" for manifest in manifests) else "note"
    gpus = yield from _gpu_stack(level)
    if gpus:
        yield attempt("CUDA packages", _gpu_packages, level)
        yield attempt("video", _video_decoder, "note")
        yield attempt("engine cache", _engine_cache, "warning")
        yield from _gpu_memory(settings.repo, models, gpus)
    yield shared_memory(manifests, len(gpus), shutil.disk_usage(SHARED_MEMORY).free)


def describe_machine() -> Generator[Finding, None, list[Gpu]]:
    """The start of a report that users share, so it has no paths or names. Returns the GPUs."""
    python = f"Python {platform.python_version()} on {platform.platform()}, with {cores()} cores"
    yield Finding("ok", "machine", python)
    names = {package.name.lower().replace("_", "-") for package in metadata.distributions()}
    packages = (
        f"{name} {metadata.version(name)}" for name in sorted(names) if _REPORTED_PACKAGES.match(name)
    )
    yield Finding("ok", "packages", ", ".join(packages))
    return (yield from _gpu_stack("error"))


def _gpu_stack(level: Level) -> Generator[Finding, None, list[Gpu]]:
    """Checks the driver, the GPUs and TensorRT. A missing part is reported at `level`. Returns the GPUs."""
    gpus = []
    try:
        gpus = find_gpus()
        yield Finding("ok", "driver", _driver())
    except BoxwrightError as error:
        # A card that is too old earns a warning even if no model needs it yet.
        own = "warning" if level == "note" and isinstance(error, UnsupportedGpuError) else level
        yield Finding(own, "driver, GPU", f"{error}; only models built with --device cpu can run here")
    for gpu in gpus:
        yield attempt(f"GPU {gpu.index}", partial(_describe, gpu), "warning")
    yield attempt("TensorRT", tensorrt_api.version, level)
    return gpus


def serving_warnings(settings: ServerSettings, *, supervised: bool = True) -> list[str]:
    """What a user should hear before a server starts, under `serve` or by its printed command."""
    manifests = readable_manifests(settings.repo).values()
    findings = [shared_memory(manifests, len(gpus_in_use(manifests)), shutil.disk_usage(SHARED_MEMORY).free)]
    if not settings.is_local:
        findings.append(_exposure(settings))
    warnings = [f"{finding.subject}: {finding.text}" for finding in findings if finding.level != "ok"]
    if not settings.is_local and not settings.tls:
        warnings.append(
            f"{settings.host} is open to other machines with no TLS: anyone who reaches it can run the "
            "models and read the traffic. Give --tls-cert and --tls-key, or put a proxy in front"
        )
    if not supervised and not settings.is_local and not find_triton().is_mended:
        warnings.append("this command has no proxy, so it keeps HTTP and metrics on loopback")
    return warnings


def shared_memory(manifests: Collection[Manifest], gpu_count: int, free_bytes: int) -> Finding:
    need = math.ceil(memory_needs.shared_memory_need(manifests, gpu_count) / MIB)
    text = f"{free_bytes // MIB} MiB free; full batches of raw 4K frames need {need} MiB"
    if free_bytes >= need * MIB:
        return Finding("ok", "/dev/shm", text)
    fix = f"what does not fit will fail. Enlarge it (Docker: --shm-size={need}m) or lower --max-batch"
    return Finding("warning", "/dev/shm", f"{text}, and {fix}")


def _gpu_memory(repo: Path, models: dict[str, Manifest], gpus: list[Gpu]) -> Iterator[Finding]:
    folders = {name: current_folder(repo, name) for name in models}
    for gpu in gpus:
        with suppress(BoxwrightError):  # a missing TensorRT has had its finding
            for level, text in memory_needs.predict_gpu_memory(folders, models, gpu.index):
                yield Finding(level, f"GPU {gpu.index} memory", text)


def attempt(subject: str, check: Callable[[], str], level: Level = "error") -> Finding:
    try:
        return Finding("ok", subject, check())
    except BoxwrightError as error:
        return Finding(level, subject, str(error))


def _video_decoder() -> str:
    from boxwright.cuda.decoding.nvdec import import_library

    return f"NVDEC, through PyNvVideoCodec {import_library().__version__}"


def _repository(models: dict[str, Manifest]) -> Finding:
    if not models:
        return Finding("warning", "repository", "it has no model yet: run `boxwright build`")
    rows = (f"{name} ({found.serving.device}, {found.precision})" for name, found in models.items())
    return Finding("ok", "repository", ", ".join(rows))


def _triton() -> str:
    triton = find_triton()
    with tempfile.TemporaryDirectory() as folder:
        assemble_backends(triton, Path(folder))
        # With no arguments a sound worker exits with its usage, and one that lacks a library says which.
        stub = subprocess.run(
            Path(folder, "python", STUB),
            env=os.environ | triton.environment(),
            capture_output=True,
            errors="replace",
            timeout=60,
        )
    _, missing, library = stub.stderr.partition(MISSING_LIBRARY)
    if missing:
        raise BoxwrightError(
            f"its Python worker cannot start without {library.partition(':')[0]}: install that, "
            "or use a Python that was built with --enable-shared"
        )
    return str(triton.executable)


def _exposure(settings: ServerSettings) -> Finding:
    triton = find_triton()
    if triton.is_mended:
        return Finding("ok", "Triton's version", f"{triton.version}; `serve` checks HTTP requests for it")
    return Finding(
        "note" if settings.is_local else "warning",
        "Triton's version",
        f"{triton.version or 'unknown'}. Those before {FIRST_MENDED_VERSION} (container 25.07) are unsafe to "
        "expose: one HTTP request can overflow their stack (CVE-2025-23310, CVE-2025-23311), so `serve` "
        "keeps their HTTP and metrics behind its own proxy. Their gRPC port has only a "
        "guard against known faults: open it only to clients that you trust (--tls-client-ca)",
    )


def _guard() -> Finding:
    """Checks that the guard, the library that is preloaded into Triton, compiles here."""
    is_old = not find_triton().is_mended
    harm = "an impossible shape or a BYTES output as a classification"
    try:
        with tempfile.TemporaryDirectory() as folder:
            compile_guard(Path(folder), checks=is_old)
    except BoxwrightError as error:
        return Finding("error", "gRPC guard", str(error))
    refusal = f"refuses {harm}, which would end this Triton, and " if is_old else ""
    return Finding("ok", "gRPC guard", f"{refusal}lets an ensemble drop requests that nobody waits for")


def _numpy() -> str:
    if find_triton().from_wheel and not np.__version__.startswith("1."):
        raise BoxwrightError(
            f"the Triton wheel corrupts tensors under NumPy {np.__version__}: pip install 'numpy<2'"
        )
    return f"{np.__version__} on Python {sys.version.split()[0]}"


def _ports(settings: ServerSettings) -> str:
    check_ports(settings)
    return ", ".join(str(port) for _, port in settings.endpoints.values()) + " are free"


def _driver() -> str:
    from boxwright.cuda.driver import call, cu

    return f"supports {describe_cuda(call(cu.cuDriverGetVersion))}"


def _gpu_packages() -> str:
    if not (find_spec("cuda") and find_spec("cuda.bindings")):
        raise BoxwrightError("cuda-bindings is not installed: install the 'gpu' or 'rtx' extra")
    return "cuda-bindings"


def _engine_cache() -> str:
    try:
        cache_root().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_root()).close()
    except OSError as error:
        raise BoxwrightError(
            f"{error}: no engine can be built; set {CACHE_VARIABLE} to a writable folder"
        ) from error
    return f"{cache_root()} holds {used_bytes() / GB:.1f} GB, and keeps to {limit_bytes() / GB:g}"


def _describe(gpu: Gpu) -> str:
    check_card(gpu)
    return f"{gpu}, {gpu.memory_bytes // MIB} MiB"
