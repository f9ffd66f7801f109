"""Compiles the library that is preloaded into Triton, and tells it the models' limits."""

import os
import shlex
import subprocess
from pathlib import Path

from boxwright.atomic_files import replacing
from boxwright.cancellations import TABLE_VARIABLE
from boxwright.manifest import Detector
from boxwright_client import contract
from boxwright_client.errors import BoxwrightError
from boxwright_tools.repository.contents import readable_manifests
from boxwright_tools.server.memory_needs import largest_file

_LIBRARY = "guard.so"
_LIMITS = "guard-limits"
_FLAGS = ("-O2", "-shared", "-fPIC", "-pthread")
_COMPILE_TIMEOUT_S = 60


def compile_guard(folder: Path, checks: bool = True) -> None:
    """Compiles the guard here, so that the wheel holds no binary. Only an old Triton needs the `checks`."""
    compiler = os.environ.get("CC") or "cc"
    names = ["cancellation.c", "supervision.c", *(["checks.c"] if checks else [])]
    sources = [Path(__file__).with_name(name) for name in names]
    try:
        with replacing(folder / _LIBRARY) as draft:  # a running server may be using the file
            command = [*shlex.split(compiler), *_FLAGS, *map(str, sources), "-ldl", "-o", str(draft)]
            subprocess.run(command, capture_output=True, check=True, timeout=_COMPILE_TIMEOUT_S)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise BoxwrightError(
            f"{compiler!r} cannot compile it: install a C compiler (Debian: gcc libc6-dev), or set CC"
        ) from error


def guard_environment(folder: Path) -> dict[str, str]:
    """The variables that preload the guard, if there is one, and that name the table of cancellations."""
    table = {TABLE_VARIABLE: str(cancellations_file(folder))}
    if not (folder / _LIBRARY).exists():
        return table
    preloaded = filter(None, [os.environ.get("LD_PRELOAD"), str(folder / _LIBRARY)])
    return table | {"LD_PRELOAD": ":".join(preloaded), "BOXWRIGHT_GUARD_LIMITS": str(folder / _LIMITS)}


def cancellations_file(folder: Path) -> Path:
    return folder / "cancellations"


def write_limits(folder: Path, repo: Path) -> None:
    """Writes the most bytes that a picture may take in each detector's inputs. A running guard rereads it."""
    lines = []
    for name, manifest in readable_manifests(repo).items():
        if isinstance(manifest.model, Detector):
            limits = manifest.serving.limits
            for port in contract.INPUTS:
                most = 3 * limits.max_image_pixels if port == contract.FRAME else largest_file(limits)
                lines.append(f"{name} {port} {most}\n")
    with replacing(folder / _LIMITS) as draft:
        draft.write_bytes(os.fsencode("".join(lines)))
