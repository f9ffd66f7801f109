"""The cache folder, which holds engines, exports, calibrations and models. Any part of it may be deleted.

When it outgrows its limit, the least recently used entries are evicted, unless a process is using them.
"""

import fcntl
import hashlib
import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple, get_args

import msgspec
from filelock import FileLock

from boxwright.atomic_files import flush_to_disk, replacing
from boxwright_client.errors import BoxwrightError

CACHE_VARIABLE = "BOXWRIGHT_CACHE_DIR"
SIZE_VARIABLE = "BOXWRIGHT_CACHE_GB"
GB = 10**9

Kind = Literal["engines", "timing", "exports", "calibration", "bench", "models", "guards"]

_USUAL_GB = 10
# The folder may hold other people's files too, so only names that start with a digest are taken for ours.
_ENTRY_NAME = re.compile(r"([0-9a-f]{32}|[0-9a-f]{16}-\d+x\d+)(\.json)?")
# A file in each entry. Processes that use the entry share a lock on it, and its time is the last use.
_IN_USE = "in-use"
_MOST_TRIES = 5
_held: dict[Path, BinaryIO] = {}


class _CacheEntry(NamedTuple):
    used_at: float
    path: Path
    size_bytes: int


def cache_root() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "boxwright"


def limit_bytes() -> int:
    setting = os.environ.get(SIZE_VARIABLE) or str(_USUAL_GB)
    with suppress(ValueError):
        if 0 <= float(setting) < math.inf:
            return int(float(setting) * GB)
    raise BoxwrightError(f"{SIZE_VARIABLE} must be a number of gigabytes, such as 2.5, not {setting!r}")


def used_bytes() -> int:
    return sum(entry.size_bytes for entry in _entries())


@contextmanager
def cache_entry(kind: Kind, name: str) -> Iterator[Path]:
    """An entry's folder, which is safe from eviction until this process ends. `name` is a `digest`.

    If the block adds a file to it, other entries make room. In a read-only cache it may not exist.
    """
    limit, folder = limit_bytes(), cache_root() / kind / name
    with suppress(OSError):
        _hold(folder)
    size_before = _size_bytes(folder)
    yield folder
    if _size_bytes(folder) > size_before:
        _trim(limit)


def write_atomically(path: Path, content: bytes) -> None:
    """Writes a file of the cache. Even after a power cut, a file that is there is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # The draft has a fixed name, under a lock, so that the next writer reuses what a killed one has left.
    with FileLock(f"{path}.lock"), replacing(path, Path(f"{path}.partial")) as draft:
        draft.write_bytes(content)
        flush_to_disk(draft)


def digest(*parts: object) -> str:
    """A file name that stands for `parts`, which are anything that msgspec encodes."""
    return hashlib.sha256(msgspec.msgpack.encode(parts, order="deterministic")).hexdigest()[:32]


def _hold(folder: Path) -> None:
    for _ in range(_MOST_TRIES):
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            marker = (folder / _IN_USE).open("a+b")
            fcntl.flock(marker, fcntl.LOCK_SH)
            earlier, _held[folder] = _held.get(folder), marker
            if earlier:
                earlier.close()
            if _is_in_place(marker):  # or else it was evicted meanwhile
                os.utime(marker.fileno())
                return


def _is_in_place(marker: BinaryIO) -> bool:
    path = Path(marker.name)
    return path.exists() and os.path.samestat(os.fstat(marker.fileno()), path.stat())


def _trim(limit: int) -> None:
    entries = sorted(_entries())
    excess = sum(entry.size_bytes for entry in entries) - limit
    for entry in entries:
        with suppress(OSError):  # another user's, or another process has just evicted it
            if excess > 0 and _evict(entry.path):
                excess -= entry.size_bytes


def _evict(path: Path) -> bool:
    if not path.is_dir():
        path.unlink()
        return True
    with (path / _IN_USE).open("a+b") as marker:
        try:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.utime(marker.fileno())  # a server may have been using it for months
            return False
        if not _is_in_place(marker):
            return False
        # The marker goes last: until then, whoever wants the entry waits for it.
        for child in path.iterdir():
            if child.name != _IN_USE:
                shutil.rmtree(child) if child.is_dir() else child.unlink()
        (path / _IN_USE).unlink()
        path.rmdir()
    return True


def _entries() -> Iterator[_CacheEntry]:
    for kind in get_args(Kind):
        for path in (cache_root() / kind).glob("*"):
            with suppress(OSError):
                if _ENTRY_NAME.fullmatch(path.name) and not path.is_symlink():
                    dated = path / _IN_USE if (path / _IN_USE).exists() else path
                    yield _CacheEntry(dated.stat().st_mtime, path, _size_bytes(path))


def _size_bytes(path: Path) -> int:
    size = 0
    with suppress(OSError):
        for file in path.rglob("*") if path.is_dir() else [path]:
            size += file.lstat().st_size
    return size
