"""Finds the machine's GPUs. Safe to import and call where CUDA's packages or driver are missing."""

import os
from typing import NamedTuple

from boxwright_client.errors import BoxwrightError

TURING = (7, 5)
# The oldest driver that runs each major version of CUDA.
_FIRST_DRIVERS = {12: 525, 13: 580}


class UnsupportedGpuError(BoxwrightError):
    """There is a GPU, but it or its driver is too old."""


class Gpu(NamedTuple):
    index: int  # type: ignore[assignment]
    name: str
    capability: tuple[int, int]
    memory_bytes: int
    uuid: str = ""  # the same in every process, whichever GPUs it is shown

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.capability[0]}.{self.capability[1]})"


def find_gpus() -> list[Gpu]:
    """Every GPU, if at least one can be used. Otherwise an error that says why, and what to do."""
    try:
        from boxwright.cuda.driver import call, cu
    except ImportError as error:
        raise BoxwrightError("cuda-bindings is not installed: add the 'gpu' or 'rtx' extra") from error
    try:
        call(cu.cuInit, 0)
    except Exception as error:  # cuda-bindings' error for a missing driver differs between its versions.
        raise BoxwrightError(f"no NVIDIA GPU and driver were found ({str(error).splitlines()[0]})") from error
    _check_driver(call(cu.cuDriverGetVersion), cu.CUDA_VERSION // 1000)
    attribute = cu.CUdevice_attribute
    gpus = []
    for index in range(call(cu.cuDeviceGetCount)):
        device = call(cu.cuDeviceGet, index)
        name = call(cu.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
        major = call(cu.cuDeviceGetAttribute, attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
        minor = call(cu.cuDeviceGetAttribute, attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
        uuid = bytes(call(cu.cuDeviceGetUuid, device).bytes).hex()
        gpus.append(Gpu(index, name, (major, minor), call(cu.cuDeviceTotalMem, device), uuid))
    if not gpus:
        raise BoxwrightError("the NVIDIA driver reports no GPU: check CUDA_VISIBLE_DEVICES")
    check_card(max(gpus, key=lambda gpu: gpu.capability))
    return gpus


def check_card(gpu: Gpu) -> None:
    """CUDA 13 compiles for nothing before Turing. With CUDA 12 that depends on the version of TensorRT."""
    from boxwright.cuda.driver import cu

    if gpu.capability < TURING and cu.CUDA_VERSION >= 13_000:
        raise UnsupportedGpuError(describe_old_card(gpu))


def describe_old_card(gpu: Gpu) -> str:
    return (
        f"{gpu} is older than Turing (7.5: a T4, a GTX 16 or an RTX 20), the oldest that CUDA 13 and "
        "today's TensorRT run on: use a newer card, and hide this one with CUDA_VISIBLE_DEVICES"
    )


def describe_cuda(version: int) -> str:
    return f"CUDA {version // 1000}.{version % 1000 // 10}"


def is_switched_on(variable: str) -> bool:
    """Reads an on/off environment variable, which is on by default."""
    setting = os.environ.get(variable) or "on"
    if setting not in ("on", "off"):
        raise BoxwrightError(f"{variable} must be on or off, not {setting!r}")
    return setting == "on"


def _check_driver(supported: int, needed_major: int) -> None:
    if supported // 1000 >= needed_major:
        return
    remedy = f"install NVIDIA's driver {_FIRST_DRIVERS[needed_major]} or later"
    if supported // 1000 == 12:
        remedy += ", or make a new environment with pip install '.[server,cuda12]' tensorrt-cu12"
    raise UnsupportedGpuError(
        f"the NVIDIA driver supports only {describe_cuda(supported)}, and the installed packages are for "
        f"CUDA {needed_major}: {remedy}"
    )
