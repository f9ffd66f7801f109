"""Whichever TensorRT is installed: full TensorRT 10 or 11, or TensorRT for RTX."""

import ctypes
import importlib
import importlib.util
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from boxwright_client.errors import BoxwrightError

_PRODUCT_BY_MODULE = {"tensorrt": "TensorRT", "tensorrt_rtx": "TensorRT-RTX"}
_OLDEST_FULL_TENSORRT = 10
_STDOUT = 1
_registered: set[str] = set()  # TensorRT refuses a library that it already has


@cache
def load_tensorrt() -> Any:
    """The `tensorrt` module, or `tensorrt_rtx` where only that is installed."""
    name = next((name for name in _PRODUCT_BY_MODULE if importlib.util.find_spec(name)), None)
    if name is None:
        raise BoxwrightError("TensorRT is not installed: install Boxwright's 'gpu' or 'rtx' extra")
    try:
        trt = importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise BoxwrightError(f"{_PRODUCT_BY_MODULE[name]} is installed but does not load: {error}") from error
    if name == "tensorrt" and int(trt.__version__.partition(".")[0]) < _OLDEST_FULL_TENSORRT:
        raise BoxwrightError(
            f"TensorRT {trt.__version__} is too old: {_OLDEST_FULL_TENSORRT} or later is needed"
        )
    return trt


def is_rtx() -> bool:
    return bool(load_tensorrt().__name__ == "tensorrt_rtx")


def version() -> str:
    """Product and version, such as "TensorRT 10.13.3.9"."""
    trt = load_tensorrt()
    return f"{_PRODUCT_BY_MODULE[trt.__name__]} {trt.__version__}"


@cache
def logger() -> Any:
    """The process's one logger, which has to outlive every builder and runtime.

    It is TensorRT's own: one written in Python would make TensorRT's background threads wait for the GIL.
    """
    trt = load_tensorrt()
    return trt.Logger(trt.Logger.ERROR)


@contextmanager
def logged_lines() -> Iterator[list[str]]:
    """What `logger` prints meanwhile, which would go to stdout. The list fills on leaving."""
    lines: list[str] = []
    with tempfile.TemporaryFile("w+", errors="replace") as capture:
        stdout = os.dup(_STDOUT)
        os.dup2(capture.fileno(), _STDOUT)
        try:
            yield lines
        finally:
            os.dup2(stdout, _STDOUT)
            os.close(stdout)
            capture.seek(0)
            lines += (line.rpartition("[E] ")[2].strip() for line in capture if line.strip())


def load_plugins(libraries: Iterable[str]) -> None:
    """Register TensorRT's own plugins and those of `libraries`, for builders and runtimes alike."""
    trt = load_tensorrt()
    trt.init_libnvinfer_plugins(logger(), "")
    registry = trt.get_plugin_registry()
    for library in libraries:
        try:
            # Older plugins register themselves on being loaded, and newer ones wait to be asked.
            loaded = ctypes.CDLL(library, mode=ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise BoxwrightError(f"cannot load the plugin library {library}: {error}") from error
        asks = hasattr(loaded, "getCreators") or hasattr(loaded, "getPluginCreators")
        if asks and library not in _registered and registry.load_library(library) is None:
            raise BoxwrightError(f"{version()} refuses the plugin library {library}")
        _registered.add(library)
