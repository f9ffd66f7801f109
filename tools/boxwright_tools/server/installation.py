"""Finding Triton, and giving it our backend."""

import importlib.util
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata, resources
from pathlib import Path

from boxwright.atomic_files import replacing
from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import naming_failures
from boxwright_tools.repository.configs import BACKEND
from boxwright_tools.server import memory_needs
from boxwright_tools.server.guard.library import compile_guard, copy_cached_guard

STUB = "triton_python_backend_stub"
_OUR_PYTHON = sysconfig.get_python_version()
_WHEEL_VERSIONS = {"0.7.0": "2.51.0"}
# Container 25.07, which fixed CVE-2025-23310 and CVE-2025-23311.
FIRST_MENDED_VERSION = "2.59.1"


@dataclass(frozen=True)
class Triton:
    executable: Path
    from_wheel: bool

    @property
    def backends(self) -> Path:
        return self.executable.parents[1] / "backends"

    @property
    def version(self) -> str | None:
        """Read from its installation, since `tritonserver` has no option that prints it."""
        if self.from_wheel:
            return _WHEEL_VERSIONS.get(metadata.version("nvidia-pytriton"))
        with suppress(OSError):
            found = re.match(rb"\d+\.\d+\.\d+", (self.executable.parents[1] / "TRITON_VERSION").read_bytes())
            return found[0].decode() if found else None
        return None

    @property
    def is_mended(self) -> bool:
        """Whether it is known to be free of the stack overflows that anyone can cause over HTTP."""
        return self.version is not None and _numbers(self.version) >= _numbers(FIRST_MENDED_VERSION)

    def has_option(self, option: str) -> bool:
        """Whether this Triton knows an option. It refuses to start on one that it does not."""
        return option in _usage(self).split()

    def environment(self) -> dict[str, str]:
        """Triton's variables. Its workers find their packages through the first `python3` on PATH."""
        # The user's own values follow ours. Of two tunables of one name, the later counts.
        lists = {"PATH": [str(Path(sys.executable).parent)], "GLIBC_TUNABLES": [memory_needs.GLIBC_TUNABLES]}
        if self.from_wheel:
            bundled = self.executable.parents[3] / "nvidia_pytriton.libs"
            lists["LD_LIBRARY_PATH"] = [sysconfig.get_config_var("LIBDIR"), str(bundled)]
        return {
            name: os.pathsep.join(filter(None, [*first, os.environ.get(name)]))
            for name, first in lists.items()
        }


def find_triton() -> Triton:
    if on_path := shutil.which("tritonserver"):
        return Triton(Path(on_path).resolve(), from_wheel=False)
    if wheel := _wheel_folder():
        return Triton(wheel / "bin" / "tritonserver", from_wheel=True)
    raise BoxwrightError("there is no tritonserver on PATH: put one there, or install the 'server' extra")


def system_backends() -> Path:
    """The backend directory of the `tritonserver` on PATH."""
    triton = find_triton()
    if triton.from_wheel:
        raise BoxwrightError(
            "there is no tritonserver on PATH: name its backend directory, "
            "or get a command for the bundled one from `boxwright serve --print-command`"
        )
    return triton.backends


def install_backend(backends: Path) -> Path:
    """Put our backend into a Triton backend directory, with the Python backend if that is missing."""
    if not (backends / "python" / STUB).exists():
        _copy_python_backend(backends / "python")
    _check_stub(backends / "python" / STUB)
    # Whoever starts Triton need not activate this environment first.
    folders = [
        folder for folder in (*site.getsitepackages(), site.getusersitepackages()) if folder in sys.path
    ]
    header = "import site\n\n" + "".join(f"site.addsitedir({folder!a})\n" for folder in folders)
    source = resources.files("boxwright").joinpath("model.py").read_bytes()
    _write(backends / BACKEND / "model.py", header.encode() + b"\n" + source)
    return backends / BACKEND


def assemble_backends(triton: Triton, backends: Path, cache_guard: bool = False) -> None:
    """Fill a directory of our own with Triton's backends and ours, leaving its installation as it is."""
    backends.mkdir(parents=True, exist_ok=True)
    if not triton.from_wheel:
        for backend in triton.backends.glob("*"):
            if backend.name != BACKEND and not (backends / backend.name).is_symlink():
                (backends / backend.name).symlink_to(backend)
    install_backend(backends)
    (copy_cached_guard if cache_guard else compile_guard)(backends, checks=not triton.is_mended)


def _numbers(version: str) -> list[int]:
    return list(map(int, version.split(".")))


@cache
def _usage(triton: Triton) -> str:
    with suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(
            [triton.executable, "--help"],
            env=os.environ | triton.environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=60,
        ).stdout
    return ""


def _wheel_folder() -> Path | None:
    spec = importlib.util.find_spec("pytriton")
    return Path(spec.origin).parent / "tritonserver" if spec and spec.origin else None


def _copy_python_backend(target: Path) -> None:
    wheel = _wheel_folder()
    if wheel is None:
        raise BoxwrightError(f"{target} does not hold Triton's Python backend, which ours runs on")
    stub = wheel / "python_backend_stubs" / _OUR_PYTHON / STUB
    if not stub.exists():
        raise BoxwrightError(f"the Triton wheel does not run on Python {_OUR_PYTHON}: use 3.10 to 3.12")
    # These are copies, because Triton refuses a link. The stub goes last, as the sign that all is there.
    for source in [*(wheel / "backends" / "python").glob("*triton_python*"), stub]:
        _write(target / source.name, source.read_bytes(), mode=0o755)


def _check_stub(stub: Path) -> None:
    linked = re.search(rb"libpython(3\.\d+)", stub.read_bytes())
    if linked and (theirs := linked[1].decode()) != _OUR_PYTHON:
        raise BoxwrightError(
            f"this Triton runs Python {theirs}, and Boxwright is installed for {_OUR_PYTHON}: "
            f"install it with python{theirs}"
        )


def _write(path: Path, content: bytes, mode: int = 0o644) -> None:
    with naming_failures(path), replacing(path) as draft:  # a running server may be using the file
        draft.write_bytes(content)
        draft.chmod(mode)
