"""Reads an engine file: a bare plan, as `trtexec` writes, or a plan after Ultralytics' JSON header."""

import atexit
import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import BinaryIO, NamedTuple

from boxwright_client.errors import BoxwrightError

PLAN_FILE = "model.plan"
_LENGTH_BYTES = 4
# A plan opens with a tag such as "ftrt", and has its builder's version in bytes 24 to 27.
_PLAN_START = re.compile(rb"[a-z]trt.{20}(.{4})", re.DOTALL)
_PLAN_START_BYTES = 28


class EngineFile(NamedTuple):
    plan: Path  # the plan without its header, which may be a copy that is deleted at exit
    metadata: dict[str, str]  # as the same exporter writes it into an ONNX file
    tensorrt_version: str  # undocumented by NVIDIA, so only ever shown


def is_engine(path: Path) -> bool:
    """Judged by content, since engines go by .engine, .plan, .trt and more."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _find_plan(file) is not None


def read_engine_file(path: Path) -> EngineFile:
    with path.open("rb") as file:
        found = _find_plan(file)
        if found is None:
            raise BoxwrightError(f"{path} is not a TensorRT engine: it holds no plan, bare or after a header")
        offset, version = found
        if not offset:
            return EngineFile(path, {}, version)
        file.seek(_LENGTH_BYTES)
        metadata = _parse_header(file.read(offset - _LENGTH_BYTES), path)
        return EngineFile(_copy_rest(file, path.name), metadata, version)


def _find_plan(file: BinaryIO) -> tuple[int, str] | None:
    """The plan's offset and version."""
    after_header = _LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little")
    for offset in (0, after_header):
        file.seek(offset)
        if start := _PLAN_START.match(file.read(_PLAN_START_BYTES)):
            return offset, ".".join(map(str, start[1]))
    return None


def _copy_rest(file: BinaryIO, name: str) -> Path:
    folder = tempfile.mkdtemp(prefix="boxwright-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    plan = Path(folder) / name
    plan.write_bytes(file.read())
    return plan


def _parse_header(header: bytes, path: Path) -> dict[str, str]:
    try:
        entries = json.loads(header, object_hook=_number_keys).items()
    except (ValueError, AttributeError) as error:
        raise BoxwrightError(f"the header before the plan in {path} is not a JSON object") from error
    return {str(key): str(value) for key, value in entries}


def _number_keys(entries: dict[str, object]) -> dict[int, object] | dict[str, object]:
    """JSON turned the class numbers in `names` into text."""
    if all(key.isdecimal() for key in entries):
        return {int(key): value for key, value in entries.items()}
    return entries
