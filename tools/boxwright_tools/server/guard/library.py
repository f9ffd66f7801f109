"""Compiles the library that is preloaded into Triton, and tells it the models' limits."""

import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from boxwright.atomic_files import replacing
from boxwright.cache import cache_entry, digest, write_atomically
from boxwright.cancellations import TABLE_VARIABLE
from boxwright.manifest import Detector, Manifest
from boxwright_client import contract
from boxwright_client.errors import BoxwrightError
from boxwright_tools.server.memory_needs import copies, largest_file

_LIBRARY = "guard.so"
_LIMITS = "guard-limits"
_FLAGS = ("-O2", "-shared", "-fPIC", "-pthread")
# The `server` extra brings this one. It is the second choice, because it takes seconds to start.
_ZIG_COMPILER = shlex.join([sys.executable, "-m", "ziglang", "cc"])
_COMPILE_TIMEOUT_S = 180


def compile_guard(folder: Path, checks: bool = True) -> None:
    """Compiles the guard here, so that the wheel holds no binary. Only an old Triton needs the `checks`."""
    sources = [
        str(path) for path in sorted(Path(__file__).parent.glob("*.c")) if checks or path.stem != "checks"
    ]
    own = os.environ.get("CC") or "cc"
    for compiler in (own, _ZIG_COMPILER):
        with (
            suppress(FileNotFoundError, PermissionError, ValueError, subprocess.SubprocessError),
            tempfile.TemporaryDirectory(dir=folder) as scratch,
        ):
            built = Path(scratch, _LIBRARY)
            subprocess.run(
                [*shlex.split(compiler), *_FLAGS, *sources, "-ldl", "-o", str(built)],
                env=os.environ | {"ZIG_GLOBAL_CACHE_DIR": scratch, "ZIG_LOCAL_CACHE_DIR": scratch},
                capture_output=True,
                check=True,
                timeout=_COMPILE_TIMEOUT_S,
            )
            built.replace(folder / _LIBRARY)  # a running server may be using the old file
            return
    raise BoxwrightError(
        f"{own!r} cannot compile the guard that Triton needs: run `pip install ziglang`, install a C "
        "compiler (Debian: gcc libc6-dev), or set CC"
    )


def copy_cached_guard(folder: Path, checks: bool) -> None:
    """As `compile_guard`, for a server that starts for each command. Zig takes 8 s to compile it."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.[ch]"))]
    name = digest(
        sources, _FLAGS, checks, platform.machine(), os.confstr("CS_GNU_LIBC_VERSION"), os.geteuid()
    )
    with cache_entry("guards", name) as entry:
        with suppress(OSError), (entry / _LIBRARY).open("rb") as cached:
            if os.fstat(cached.fileno()).st_uid == os.geteuid():  # never run another user's code
                (folder / _LIBRARY).write_bytes(cached.read())
                return
        compile_guard(folder, checks)
        with suppress(OSError):
            write_atomically(entry / _LIBRARY, (folder / _LIBRARY).read_bytes())


def guard_environment(folder: Path) -> dict[str, str]:
    """The variables that preload the guard, and that name its files."""
    preloaded = filter(None, [os.environ.get("LD_PRELOAD"), str(folder / _LIBRARY)])
    return {
        TABLE_VARIABLE: str(cancellations_file(folder)),
        "LD_PRELOAD": ":".join(preloaded),
        "BOXWRIGHT_GUARD_LIMITS": str(folder / _LIMITS),
    }


def cancellations_file(folder: Path) -> Path:
    return folder / "cancellations"


def write_limits(folder: Path, manifests: Mapping[str, Manifest], gpu_count: int) -> None:
    """Writes the most bytes of each model's queue, and of a picture in each input. The guard rereads it."""
    lines = []
    for name, manifest in manifests.items():
        limits = manifest.serving.limits
        lines.append(f"{name} --max-queue-bytes {limits.max_queue_bytes * copies(manifest, gpu_count)}\n")
        if isinstance(manifest.model, Detector):
            for port in contract.INPUTS:
                most = 3 * limits.max_image_pixels if port == contract.FRAME else largest_file(limits)
                lines.append(f"{name} {port} {most}\n")
    with replacing(folder / _LIMITS) as draft:
        draft.write_bytes(os.fsencode("".join(lines)))
