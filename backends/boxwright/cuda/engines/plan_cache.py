"""Built engines on disk, outside the model repository."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec
from filelock import FileLock

from boxwright.cache import CACHE_VARIABLE, cache_root, digest, write_atomically
from boxwright_client.errors import BoxwrightError

_RUNTIME_CACHE = "runtime.cache"


class CachedEngine(NamedTuple):
    plan: Path
    # Where TensorRT-RTX's compiled kernels belong; it may not exist yet. None for a user's ready engine.
    runtime_cache: Path | None


class Origin(msgspec.Struct, frozen=True):
    """What built a plan."""

    tensorrt: str
    gpu: str


class _Receipt(msgspec.Struct, frozen=True):
    origin: Origin
    sha256: str


def find(key: str, origin: Origin) -> CachedEngine | None:
    """The entry for this key and origin, if it is there and undamaged."""
    entry = _entry(key, origin)
    receipt = _read_receipt(entry.plan)
    is_sound = receipt and entry.plan.is_file() and receipt == _receipt_for(entry.plan.read_bytes(), origin)
    return entry if is_sound else None


def find_or_build(key: str, origin: Origin, build: Callable[[], bytes]) -> CachedEngine:
    """Of several processes that miss an entry at once, one calls `build`."""
    entry = _entry(key, origin)
    try:
        # Looking before locking lets a read-only cache serve.
        if not find(key, origin):
            entry.plan.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(entry.plan.with_name("build.lock")):
                if not find(key, origin):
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


def _entry(key: str, origin: Origin) -> CachedEngine:
    folder = cache_root() / "engines" / digest(key, origin)
    return CachedEngine(folder / "engine.plan", folder / _RUNTIME_CACHE)


def _store(entry: CachedEngine, origin: Origin, plan: bytes) -> None:
    entry.plan.with_name(_RUNTIME_CACHE).unlink(missing_ok=True)
    write_atomically(entry.plan, plan)
    write_atomically(_receipt_file(entry.plan), msgspec.json.encode(_receipt_for(plan, origin)))


def _receipt_for(plan: bytes, origin: Origin) -> _Receipt:
    return _Receipt(origin, hashlib.sha256(plan).hexdigest())


def _read_receipt(plan: Path) -> _Receipt | None:
    try:
        return msgspec.json.decode(_receipt_file(plan).read_bytes(), type=_Receipt)
    except (OSError, ValueError, msgspec.DecodeError):
        return None


def _receipt_file(plan: Path) -> Path:
    return plan.with_name(f"{plan.name}.json")
