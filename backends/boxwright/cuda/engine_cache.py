"""Built engines on disk, outside the model repository. Any part of the cache may be deleted at any time."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec
from filelock import FileLock

from boxwright_client.errors import BoxwrightError

CACHE_VARIABLE = "BOXWRIGHT_CACHE_DIR"


class CachedEngine(NamedTuple):
    plan: Path
    runtime_cache: Path  # where TensorRT-RTX's compiled kernels belong; it may not exist yet


class Origin(msgspec.Struct, frozen=True):
    """What built a plan."""

    tensorrt: str
    gpu: str


class _Receipt(msgspec.Struct, frozen=True):
    origin: Origin
    sha256: str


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


def find_or_build(key: str, origin: Origin, build: Callable[[], bytes]) -> CachedEngine:
    """The entry for this key and origin. Of several processes that miss it at once, one calls `build`."""
    folder = cache_root() / "engines" / digest(key, origin)
    entry = CachedEngine(folder / "engine.plan", folder / "runtime.cache")
    try:
        # Looking before locking lets a read-only cache serve.
        if not _is_sound(entry.plan, origin):
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / "build.lock"):
                if not _is_sound(entry.plan, origin):
                    _store(entry, origin, build())
    except OSError as error:
        raise BoxwrightError(
            f"cannot use the engine cache: {error}; set {CACHE_VARIABLE} to a writable folder with room"
        ) from error
    return entry


def origin_of(plan: Path) -> Origin | None:
    """What built a plan, if it came from a cache."""
    receipt = _read_receipt(plan)
    return receipt.origin if receipt else None


def _store(entry: CachedEngine, origin: Origin, plan: bytes) -> None:
    entry.runtime_cache.unlink(missing_ok=True)
    write_atomically(entry.plan, plan)
    receipt = _Receipt(origin, hashlib.sha256(plan).hexdigest())
    write_atomically(_receipt_file(entry.plan), msgspec.json.encode(receipt))


def _is_sound(plan: Path, origin: Origin) -> bool:
    receipt = _read_receipt(plan)
    if receipt is None or not plan.is_file():
        return False
    return receipt == _Receipt(origin, hashlib.sha256(plan.read_bytes()).hexdigest())


def _read_receipt(plan: Path) -> _Receipt | None:
    try:
        return msgspec.json.decode(_receipt_file(plan).read_bytes(), type=_Receipt)
    except (OSError, ValueError, msgspec.DecodeError):
        return None


def _receipt_file(plan: Path) -> Path:
    return plan.with_name(f"{plan.name}.json")
