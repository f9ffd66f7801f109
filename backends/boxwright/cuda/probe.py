"""Finds the machine's GPUs. Safe to import and call where CUDA's packages or driver are missing."""

from typing import NamedTuple

from boxwright_client.errors import BoxwrightError


class Gpu(NamedTuple):
    index: int  # type: ignore[assignment]
    name: str
    capability: tuple[int, int]
    memory_bytes: int


def find_gpus() -> list[Gpu]:
    """At least one GPU, or an error that says why there is none."""
    try:
        from boxwright.cuda.driver import call, cu
    except ImportError as error:
        raise BoxwrightError("cuda-bindings is not installed: add the 'gpu' or 'rtx' extra") from error
    try:
        call(cu.cuInit, 0)
    except Exception as error:  # cuda-bindings' error for a missing driver differs between its versions.
        raise BoxwrightError(f"no NVIDIA GPU and driver were found ({str(error).splitlines()[0]})") from error
    attribute = cu.CUdevice_attribute
    gpus = []
    for index in range(call(cu.cuDeviceGetCount)):
        device = call(cu.cuDeviceGet, index)
        name = call(cu.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
        major = call(cu.cuDeviceGetAttribute, attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
        minor = call(cu.cuDeviceGetAttribute, attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
        gpus.append(Gpu(index, name, (major, minor), call(cu.cuDeviceTotalMem, device)))
    if not gpus:
        raise BoxwrightError("the NVIDIA driver reports no GPU: check CUDA_VISIBLE_DEVICES")
    return gpus
