"""From a Paddle inference folder to ONNX. paddle2onnx pins an old ONNX, so it runs as a separate command."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from rich.text import Text

from boxwright.cache import cache_entry, digest, write_atomically
from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log

CONVERTER_VARIABLE = "BOXWRIGHT_PADDLE2ONNX"
_INSTALL = (
    "python3 -m venv ~/paddle2onnx && ~/paddle2onnx/bin/pip install 'paddle2onnx>=2.1' 'paddlepaddle<3.3' "
    f"packaging setuptools && export {CONVERTER_VARIABLE}=~/paddle2onnx/bin/paddle2onnx"
)
# The default optimiser, Polygraphy, installs packages by itself.
_OPTIONS = ("--opset_version", "16", "--optimize_tool", "None")
# How paddle2onnx 2.1 fails on a program that Paddle 3.3 saved.
_TOO_NEW = "MUST be ir::FloatAttribute"
_PROGRAM_SUFFIXES = (".json", ".pdmodel")  # Paddle 3's, then Paddle 2's
_WEIGHTS_SUFFIX = ".pdiparams"


def is_inference_folder(path: Path) -> bool:
    return path.is_dir() and any(file.suffix in (_WEIGHTS_SUFFIX, ".pdmodel") for file in path.iterdir())


def convert_folder(folder: Path) -> Path:
    """The folder's model as an ONNX file, which is cached and named after the folder."""
    folder = folder.resolve()
    program, weights = _find_model(folder)
    key = digest(_OPTIONS, [hashlib.sha256(file.read_bytes()).digest() for file in (program, weights)])
    with cache_entry("exports", key) as entry:
        converted = entry / f"{folder.name}.onnx"
        if not converted.is_file():
            converter = _find_converter()
            entry.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=entry) as scratch:
                partial = Path(scratch).resolve() / "model.onnx"
                _convert(converter, program, weights, partial)
                write_atomically(converted, partial.read_bytes())
    return converted


def _find_model(folder: Path) -> tuple[Path, Path]:
    found = sorted(folder.glob(f"*{_WEIGHTS_SUFFIX}"))
    if len(found) != 1:
        raise BoxwrightError(
            f"a Paddle inference folder has one {_WEIGHTS_SUFFIX} file, and {folder} has {len(found)}: "
            "give the folder that PaddleDetection's tools/export_model.py wrote"
        )
    programs = [found[0].with_suffix(suffix) for suffix in _PROGRAM_SUFFIXES]
    program = next((file for file in programs if file.is_file()), None)
    if program is None:
        raise BoxwrightError(f"{folder} has {found[0].name} but no {' or '.join(p.name for p in programs)}")
    return program, found[0]


def _find_converter() -> str:
    named = os.environ.get(CONVERTER_VARIABLE)
    if found := shutil.which(Path(named).expanduser() if named else "paddle2onnx"):
        return found
    cause = f"{CONVERTER_VARIABLE} is {named!r}, which is not a command" if named else "it is not on PATH"
    raise BoxwrightError(
        f"a Paddle folder needs paddle2onnx, and {cause}. Give it an environment of its own: {_INSTALL}"
    )


def _convert(converter: str, program: Path, weights: Path, target: Path) -> None:
    log.print(f"converting {program.parent.name} with {converter}")
    files = {
        "model_dir": program.parent,
        "model_filename": program.name,
        "params_filename": weights.name,
        "save_file": target,
    }
    run = subprocess.run(
        [converter, *(f"--{flag}={value}" for flag, value in files.items()), *_OPTIONS],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    if run.returncode or not target.is_file() or not target.stat().st_size:
        raise BoxwrightError(
            f"paddle2onnx (2.1 or later is needed) could not convert {program.parent}: {_cause(run.stdout)}"
        )


def _cause(output: str) -> str:
    """The first error is the cause: paddle2onnx carries on after it, and then trips over something else."""
    if _TOO_NEW in output:
        return "it cannot read models saved by Paddle 3.3; export again with 'paddlepaddle<3.3'"
    lines = [line.strip() for line in Text.from_ansi(output).plain.splitlines() if line.strip()]
    errors = [line for line in lines if "error" in line.lower()]
    return errors[0] if errors else lines[-1] if lines else "it printed nothing"
