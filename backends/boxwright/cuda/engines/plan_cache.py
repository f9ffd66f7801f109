"""Built engines on disk, outside the model repository."""

import hashlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import msgspec
from filelock import FileLock, Timeout

from boxwright import progress
from boxwright.cache import CACHE_VARIABLE, cache_entry, cache_root, digest, write_atomically
from boxwright.cuda.probe import Gpu
from boxwright_client.errors import BoxwrightError

_PLAN, _RUNTIME_CACHE = "engine.plan", "runtime.cache"


class CachedEngine(NamedTuple):
    plan: Path
    # Where TensorRT-RTX's compiled kernels belong; it may not exist yet. None for a user's ready engine.
    runtime_cache: Path | None


Check = Callable[[CachedEngine], None]


class Origin(msgspec.Struct, frozen=True):
    """What built a plan."""

    tensorrt: str
    gpu: str


class _Receipt(msgspec.Struct, frozen=True):
    origin: Origin
    sha256: str


def find(key: str, origin: Origin) -> CachedEngine | None:
    """The entry for this key and origin, if it is there and undamaged."""
    with cache_entry("engines", digest(key, origin)) as folder:
        return _sound_entry(folder, origin)


def find_or_build(
    key: str,
    origin: Origin,
    build: Callable[[], bytes],
    check: Check | None = None,
    graph: object = "a graph",
) -> CachedEngine:
    """Of several processes that miss an entry at once, one builds it. If `check` raises, nothing is kept."""
    try:
        with cache_entry("engines", digest(key, origin)) as folder:
            # Looking before locking lets a read-only cache serve.
            if entry := _sound_entry(folder, origin):
                return entry
            folder.mkdir(parents=True, exist_ok=True)
            with progress.turn_at(folder / "build.lock", f"another process to build the engine of {graph}"):
                return _sound_entry(folder, origin) or _store(folder, origin, build(), check)
    except OSError as error:
        raise BoxwrightError(
            f"cannot use the engine cache: {error}; set {CACHE_VARIABLE} to a writable folder with room"
        ) from error


def turn_on(gpu: Gpu) -> AbstractContextManager[None]:
    """One build at a time: TensorRT times its tactics on the GPU, and takes most of its memory to do so."""
    return progress.turn_at(_gpu_lock(gpu), f"another engine's build on GPU {gpu.index}")


def is_building_on(gpu: Gpu) -> bool:
    try:
        with FileLock(_gpu_lock(gpu), blocking=False):
            return False
    except OSError as error:  # in a read-only cache, nothing is built
        return isinstance(error, Timeout)


def origin_of(plan: Path) -> Origin | None:
    """What built a plan, if it came from a cache."""
    receipt = _read_receipt(plan)
    return receipt.origin if receipt else None


def _gpu_lock(gpu: Gpu) -> Path:
    return cache_root() / f"gpu-{gpu.uuid}.lock"


def _sound_entry(folder: Path, origin: Origin) -> CachedEngine | None:
    plan = folder / _PLAN
    receipt = _read_receipt(plan)
    is_sound = receipt and plan.is_file() and receipt == _receipt_for(plan.read_bytes(), origin)
    return CachedEngine(plan, folder / _RUNTIME_CACHE) if is_sound else None


def _store(folder: Path, origin: Origin, plan: bytes, check: Check | None) -> CachedEngine:
    """Writes the plan, checks it, and only then writes the receipt without which no process uses it."""
    entry, receipt = CachedEngine(folder / _PLAN, folder / _RUNTIME_CACHE), _receipt_file(folder / _PLAN)

    def discard() -> None:
        for file in (receipt, entry.plan, folder / _RUNTIME_CACHE):
            file.unlink(missing_ok=True)

    discard()
    try:
        write_atomically(entry.plan, plan)
        if check:
            check(entry)
        write_atomically(receipt, msgspec.json.encode(_receipt_for(plan, origin)))
    except BaseException:
        discard()
        raise
    return entry


def _receipt_for(plan: bytes, origin: Origin) -> _Receipt:
    return _Receipt(origin, hashlib.sha256(plan).hexdigest())


def _read_receipt(plan: Path) -> _Receipt | None:
    try:
        return msgspec.json.decode(_receipt_file(plan).read_bytes(), type=_Receipt)
    except (OSError, ValueError, msgspec.DecodeError):
        return None


def _receipt_file(plan: Path) -> Path:
    return plan.with_name(f"{plan.name}.json")
