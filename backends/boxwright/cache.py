"""The folder for what can be made again: engines, exports and calibrations. Any part of it may be deleted."""

import hashlib
import os
from pathlib import Path

import msgspec
from filelock import FileLock

CACHE_VARIABLE = "BOXWRIGHT_CACHE_DIR"


def cache_root() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "boxwright"


def write_atomically(path: Path, content: bytes) -> None:
    """Whatever happens meanwhile, `path` ends with all of its old content or all of the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # One fixed name, under a lock, so that what a killed writer leaves is taken over by the next.
    partial = path.with_name(f"{path.name}.partial")
    with FileLock(path.with_name(f"{path.name}.lock")):
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def digest(*parts: object) -> str:
    """A file name that stands for `parts`, which are anything that msgspec encodes."""
    return hashlib.sha256(msgspec.msgpack.encode(parts, order="deterministic")).hexdigest()[:32]
