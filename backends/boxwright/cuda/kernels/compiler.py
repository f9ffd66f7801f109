"""Compiles the `.cu` files with NVRTC for the GPU at hand, and launches their kernels."""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from boxwright.cuda import quick_calls
from boxwright.cuda.driver import CudaError, call, cu
from boxwright.cuda.memory import Address, DeviceArray, PinnedArray
from boxwright.cuda.stream import CudaStream

SOURCES = Path(__file__).parent

Argument = DeviceArray | PinnedArray | Address | int | float | bytes
_CODES: dict[type, str] = {int: "i", float: "f"}


@cache
def compile_source(name: str, capability: tuple[int, int]) -> bytes:
    """The machine code of `NAME.cu`. This needs no GPU."""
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
    def __init__(self, stream: CudaStream, source: str, name: str, threads: int) -> None:
        self.threads = threads
        self._stream = stream
        module = _load(source, stream.gpu.index, stream.gpu.capability)
        self._function = call(cu.cuModuleGetFunction, module, name.encode())
        self._parameters: _LaunchArguments | None = None

    def launch(self, grid: tuple[int, ...], *arguments: Argument) -> None:
        """Arrays are passed as pointers, numbers as 32 bits, and bytes as they are.

        The first launch fixes each argument's type and size.
        """
        parameters = self._parameters = self._parameters or _LaunchArguments(arguments)
        parameters.fill(*[getattr(argument, "pointer", argument) for argument in arguments])
        blocks, threads = (*grid, 1, 1)[:3], (self.threads, 1, 1)
        stream, address = self._stream.handle, parameters.address
        call(quick_calls.cuLaunchKernel, self._function, *blocks, *threads, 0, stream, address, 0)


class _LaunchArguments:
    """The values of a launch, and the list of their addresses that CUDA takes."""

    def __init__(self, arguments: Sequence[Argument]) -> None:
        codes = [
            f"{len(argument)}s" if isinstance(argument, bytes) else _CODES.get(type(argument), "Q")
            for argument in arguments
        ]
        layout = struct.Struct("=" + "".join(codes))
        values = ctypes.create_string_buffer(layout.size)
        starts = accumulate(map(struct.calcsize, codes[:-1]), initial=ctypes.addressof(values))
        self._addresses = (ctypes.c_void_p * len(codes))(*starts)
        self.address = ctypes.addressof(self._addresses)
        self.fill = partial(layout.pack_into, values, 0)
