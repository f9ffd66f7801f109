"""The file that Triton loads. It imports this as a bare `model`, so the code lives in the package."""

from contextlib import suppress
from pathlib import Path

# Triton lets every user read the file through which it passes this worker's pictures. `serve` prevents that.
# Under a plain `tritonserver` this is our first chance, so it comes before the slow imports.
for _file in Path("/proc/self/fd").iterdir():
    with suppress(OSError):
        if _file.readlink().parent == Path("/dev/shm").resolve():
            _file.chmod(0o600)

from boxwright.serving.adapter import TritonPythonModel  # noqa: E402

__all__ = ["TritonPythonModel"]
