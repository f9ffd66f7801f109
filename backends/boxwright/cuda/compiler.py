"""Compiles the `.cu` files with NVRTC for the GPU at hand, and launches their kernels."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from boxwright.cuda.driver import CudaError, call, cu
from boxwright.cuda.memory import DeviceArray, PinnedArray
from boxwright.cuda.stream import Stream

SOURCES = Path(__file__).parent / "kernels"

Argument = DeviceArray | PinnedArray | int | float


@cache
def compile_source(name: str, capability: tuple[int, int]) -> bytes:
    """The machine code of `kernels/NAME.cu`. This needs no GPU."""
    source = SOURCES / f"{name}.cu"
    program = call(nvrtc.nvrtcCreateProgram, source.read_bytes(), source.name.encode(), 0, [], [])
    # Without fused multiply-add, kernels round as NumPy does, so NMS decides alike on both devices.
    options = [b"--gpu-architecture=sm_%d%d" % capability, b"--std=c++17", b"--fmad=false", b"-lineinfo"]
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if failed:
            log = bytearray(call(nvrtc.nvrtcGetProgramLogSize, program))
            call(nvrtc.nvrtcGetProgramLog, program, log)
            raise CudaError(f"NVRTC cannot compile {source.name} for this GPU: {log[:-1].decode()}")
        code = bytearray(call(nvrtc.nvrtcGetCUBINSize, program))
        call(nvrtc.nvrtcGetCUBIN, program, code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return bytes(code)


@cache
def _load(name: str, gpu_index: int, capability: tuple[int, int]) -> Any:
    return call(cu.cuModuleLoadData, compile_source(name, capability))


class Kernel:
    def __init__(self, stream: Stream, source: str, name: str, threads: int) -> None:
        self.threads = threads
        self._stream = stream
        module = _load(source, stream.gpu.index, stream.gpu.capability)
        self._function = call(cu.cuModuleGetFunction, module, name.encode())

    def launch(self, grid: tuple[int, ...], *arguments: Argument) -> None:
        """Arrays are passed as pointers, and numbers as 32 bits."""
        values = tuple(getattr(argument, "pointer", argument) for argument in arguments)
        types = tuple(_C_TYPES.get(type(argument), ctypes.c_void_p) for argument in arguments)
        blocks = (*grid, 1, 1)[:3]
        call(
            cu.cuLaunchKernel,
            self._function,
            *blocks,
            self.threads,
            1,
            1,
            0,
            self._stream.handle,
            (values, types),
            0,
        )


_C_TYPES: dict[type, Any] = {int: ctypes.c_int, float: ctypes.c_float}
