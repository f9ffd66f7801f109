"""cuda-python's driver API, with errors raised instead of returned."""

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from boxwright_client.errors import BoxwrightError

cu: Any = driver


class CudaError(BoxwrightError):
    pass


class OutOfMemoryError(CudaError):
    pass


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a driver function, raises if it failed, and gives its result if it has one."""
    status, *results = function(*arguments)
    if status:
        kind = OutOfMemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else CudaError
        raise kind(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None
