"""Compiles a `.cu` file for the CPU, and runs its kernels."""

import ctypes
import re
import struct
import tempfile
from functools import cache
from pathlib import Path

from tests.support.emulator.memory import JUNK, DeviceFault
from tests.support.programs import run

_KERNEL_NAME = re.compile(r"__global__\s+void\s+(?:__launch_bounds__\([^)]*\)\s*)?(\w+)")
_FLAGS = [
    *("-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-w", f"-DJUNK={JUNK}"),
    "-ffp-contract=off",  # as the product's --fmad=false
    "-fno-strict-aliasing",
    "-U_FORTIFY_SOURCE",  # its longjmp refuses to change stacks
    # A GPU faults on a misaligned address, and `bounds` guards shared and local arrays.
    *("-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"),
]


@cache
def compile_for_cpu(source):
    exports = [f"EXPORT_KERNEL({name})" for name in _KERNEL_NAME.findall(source.read_text())]
    unit = "\n".join([f'#include "{Path(__file__).with_name("cuda.h")}"', f'#include "{source}"', *exports])
    with tempfile.TemporaryDirectory() as folder:
        run("g++", *_FLAGS, "-x", "c++", "-", "-o", f"{folder}/kernels.so", input=unit)
        return ctypes.CDLL(f"{folder}/kernels.so")


class CpuKernel:
    def __init__(self, library, name):
        self._name = name
        self._launch, layout = library[f"launch_{name}"], library[f"layout_of_{name}"]
        self._launch.restype = layout.restype = ctypes.c_char_p
        self._codes = layout().decode().split()

    def check_layout(self, layout):
        """A driver cannot tell that it was given an int for a float, or an argument too few."""
        given = re.findall(r"\d*[a-zA-Z]", layout)
        fits = len(given) == len(self._codes) and all(
            theirs in (ours, f"{struct.calcsize(ours)}s")
            for theirs, ours in zip(given, self._codes, strict=True)
        )
        assert fits, f"{self._name} takes {' '.join(self._codes)}, and is given {' '.join(given)}"

    def bind(self, grid, block, parameters):
        """A function that runs the kernel, with the values that `parameters` points to now."""
        addresses = (ctypes.c_void_p * len(self._codes)).from_address(parameters)
        values = [
            ctypes.create_string_buffer(ctypes.string_at(address, struct.calcsize(code)))
            for address, code in zip(addresses, self._codes, strict=True)
        ]

        def launch():
            pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            if fault := self._launch((ctypes.c_uint * 6)(*grid, *block), pointers):
                raise DeviceFault(f"{self._name} met {fault.decode()}")

        return launch
