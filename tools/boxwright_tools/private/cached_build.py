"""A model's file, built once into a repository of its own in the cache."""

import dataclasses
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import onnx
from filelock import FileLock
from google.protobuf.message import DecodeError

import boxwright
from boxwright.cache import CACHE_VARIABLE, cache_entry, digest, write_atomically
from boxwright.cuda import probe
from boxwright.cuda.engines import tensorrt_api
from boxwright_client.errors import BoxwrightError
from boxwright_tools import repository
from boxwright_tools.console import log

if TYPE_CHECKING:
    from boxwright_tools.building import BuildOptions

# Written last, and lists the repository's files, since any part of the cache may be deleted.
_CONTENTS = "contents.json"
_PLAIN_NAME = "model"  # for a file whose own name cannot be a model's
_PADDLE_CONFIG = "infer_cfg.yml"
_CHUNK_BYTES = 1 << 20


def cached_repository(source: str, options: "BuildOptions | None", name: str | None) -> Path:
    """It holds one model. No `options` means the defaults, and spares a second's imports if it is there."""
    key = digest(_source_identity(source), _options_identity(options), name, _builder_identity())
    with cache_entry("models", key) as entry:
        repo = entry.absolute() / "repository"
        if _is_whole(entry):
            return repo
        if not os.access(entry, os.W_OK):
            raise BoxwrightError(f"cannot write {entry}: set {CACHE_VARIABLE} to a folder for built models")
        with FileLock(entry / "build.lock"):
            if not _is_whole(entry):  # or another command has built it meanwhile
                (entry / _CONTENTS).unlink(missing_ok=True)
                shutil.rmtree(repo, ignore_errors=True)
                _build(source, options, name, repo)
                files = [str(path.relative_to(repo.parent)) for path in repo.glob("*/**/*") if path.is_file()]
                write_atomically(entry / _CONTENTS, json.dumps(files).encode())
    return repo


def _is_whole(entry: Path) -> bool:
    with suppress(OSError):
        return all((entry / name).exists() for name in json.loads((entry / _CONTENTS).read_bytes()))
    return False


def _build(source: str, options: "BuildOptions | None", name: str | None, repo: Path) -> None:
    from boxwright_tools import building
    from boxwright_tools.building.sources.kinds import kind_of

    kind_of(source)  # refuses a mistyped path
    log.print(f"Building {source} into the cache, which is needed only once.")
    if name is None:
        try:
            repository.check_name(name := building.default_name(source))
        except BoxwrightError:
            name = _PLAIN_NAME
    options = options or building.BuildOptions()
    # It has the fewest processes to start, and is as fast.
    building.build_model(source, name, repo, dataclasses.replace(options, layout=options.layout or "fused"))


def _source_identity(source: str) -> object:
    path = Path(source)
    if not path.exists():
        return source  # a name on the Hugging Face hub
    companions = [path.with_name(_PADDLE_CONFIG), *_external_weights(path)] if path.is_file() else []
    return os.fsencode(path.absolute().name), [_fingerprint(each) for each in (path, *companions)]


def _external_weights(path: Path) -> list[Path]:
    with suppress(DecodeError):  # it is another kind of model, or the build will say what is wrong
        tensors = onnx.load(path, format="protobuf", load_external_data=False).graph.initializer
        names = {each.value for tensor in tensors for each in tensor.external_data if each.key == "location"}
        return [path.parent / name for name in sorted(names)]
    return []


def _options_identity(options: "BuildOptions | None") -> object:
    if options is None or options == type(options)():
        return None
    return ascii(options), list(map(_source_identity, _texts_in(dataclasses.astuple(options))))


def _texts_in(value: object) -> Iterator[str]:
    """Any of them may name a file or folder, such as labels or a second stage."""
    if isinstance(value, tuple | list):
        for each in value:
            yield from _texts_in(each)
    elif value and isinstance(value, str | Path):
        yield str(value)


def _fingerprint(path: Path) -> object:
    """A file counts by its content. A folder may hold a whole dataset, so it counts by sizes and times."""
    if path.is_dir():
        files = ((file, file.stat()) for file in sorted(path.rglob("*")) if file.is_file())
        return [(bytes(file.relative_to(path)), status.st_size, status.st_mtime_ns) for file, status in files]
    if not path.is_file():
        return None
    hashed = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            hashed.update(chunk)
    return hashed.digest()


def _builder_identity() -> object:
    """An upgrade may build better, and a GPU that comes or goes changes the device that a build chooses."""
    tools = Path(__file__).parents[1]
    code = [*(tools / "building").rglob("*.py"), *(tools / "repository").glob("*.py")]
    code += Path(boxwright.__file__).parent.glob("*.py")
    hardware = None
    with suppress(BoxwrightError):
        hardware = probe.find_gpus()[0].name, tensorrt_api.version()
    return list(map(_fingerprint, sorted(code))), hardware
