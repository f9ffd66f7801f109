"""Driver calls that return at once, made without releasing the GIL.

cuda-python releases it for every call. Beside a hundred decoder threads, getting it back takes ten times as
long as the call. These functions have cuda-python's names and results.
"""

import ctypes
from collections.abc import Callable
from ctypes import c_float, c_size_t, c_uint, c_void_p
from functools import cache
from typing import Any

from boxwright.cuda.driver import cu


def _call(name: str, *types: Any) -> Callable[..., tuple[Any, ...]]:
    @cache
    def find() -> Any:
        function = ctypes.PyDLL("libcuda.so.1")[name]
        function.argtypes = types
        return function

    def run(*arguments: Any) -> tuple[Any, ...]:
        status = find()(*map(int, arguments))
        return (status and cu.CUresult(status),)

    run.__name__ = name
    return run


cuCtxSetCurrent = _call("cuCtxSetCurrent", c_void_p)
cuEventRecord = _call("cuEventRecord", c_void_p, c_void_p)
cuGraphLaunch = _call("cuGraphLaunch", c_void_p, c_void_p)
cuLaunchKernel = _call("cuLaunchKernel", c_void_p, *[c_uint] * 7, *[c_void_p] * 3)
cuMemcpyDtoDAsync = _call("cuMemcpyDtoDAsync_v2", c_void_p, c_void_p, c_size_t, c_void_p)
cuStreamQuery = _call("cuStreamQuery", c_void_p)
cuStreamWaitEvent = _call("cuStreamWaitEvent", c_void_p, c_void_p, c_uint)
_elapsed_time = _call("cuEventElapsedTime", c_void_p, c_void_p, c_void_p)


def cuEventElapsedTime(start: Any, stop: Any) -> tuple[Any, ...]:
    milliseconds = c_float()
    return *_elapsed_time(ctypes.addressof(milliseconds), start, stop), milliseconds.value
