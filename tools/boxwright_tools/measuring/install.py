"""Put a perf_analyzer that runs on an older glibc into this Python environment.

Run as `python -m boxwright_tools.measuring.install`. The perf-analyzer package needs glibc 2.38, so this
takes the program from an older tritonclient wheel, and two libraries from the Triton wheel.
"""

import shlex
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

from boxwright_tools.console import log

_VERSION = "2.51.0"
_LIBRARIES = {"libb64.so.0d": "libb64-*", "libcudart.so.12": "libcudart-*"}


def main() -> None:
    launcher = Path(sysconfig.get_path("scripts"), "perf_analyzer")
    if launcher.exists():
        log.print(f"{launcher} is already there")
        return
    home = Path(sys.prefix, "libexec", "perf_analyzer")
    home.mkdir(parents=True, exist_ok=True)
    _link_libraries(home)
    program = home / "perf_analyzer"
    program.write_bytes(_download_program())
    program.chmod(0o755)
    launcher.write_text(
        f'#!/bin/sh\nLD_LIBRARY_PATH={shlex.quote(str(home))} exec {shlex.quote(str(program))} "$@"\n'
    )
    launcher.chmod(0o755)
    log.print(f"installed {launcher}")


def _link_libraries(home: Path) -> None:
    bundled = Path(sysconfig.get_path("purelib"), "nvidia_pytriton.libs")
    for name, pattern in _LIBRARIES.items():
        library = next(bundled.glob(pattern), None)
        if library is None:
            sys.exit("error: this needs the 'server' extra. In a clone: pip install '.[server]'")
        (home / name).unlink(missing_ok=True)
        (home / name).symlink_to(library)


def _download_program() -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        download = ["download", "--quiet", "--no-deps", "--dest", folder, f"tritonclient=={_VERSION}"]
        if subprocess.run([sys.executable, "-m", "pip", *download], check=False).returncode:
            sys.exit(f"error: pip could not download tritonclient {_VERSION}")
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            return wheel.read(f"tritonclient-{_VERSION}.data/data/bin/perf_analyzer")


if __name__ == "__main__":
    main()
