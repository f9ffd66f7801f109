"""Recognises a YOLO checkpoint, which only its own framework can export, without unpickling it."""

import shlex
import zipfile
from pathlib import Path

from boxwright_tools.console import MultilineError

# The model's class is named near the start of the pickle.
_BYTES_READ = 1 << 20


def refuse_yolo_checkpoint(path: Path) -> None:
    pickled = _pickle_of(path)
    weights, graph = (shlex.quote(str(file)) for file in (path, path.with_suffix(".onnx")))
    if b"ultralytics.nn." in pickled:
        raise MultilineError(
            f"{path} is an Ultralytics checkpoint. Export it (pip install ultralytics), and build that:",
            f"yolo export model={weights} format=onnx dynamic=True",
            f"boxwright build {graph}",
        )
    if b"models.yolo" in pickled:
        raise MultilineError(
            f"{path} is a checkpoint of YOLOv5, v7 or v9. Export it in a clone of the repository that "
            "trained it (for YOLOv7, with --grid in place of --include onnx), and build that:",
            f"python export.py --weights {shlex.quote(str(path.absolute()))} --include onnx",
            f"boxwright build {graph}",
        )


def _pickle_of(path: Path) -> bytes:
    """Empty for a file that is not torch's zip archive, which the checkpoint reader then judges."""
    try:
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                if name.endswith("/data.pkl"):
                    with archive.open(name) as file:
                        return file.read(_BYTES_READ)
    except zipfile.BadZipFile:
        pass
    return b""
