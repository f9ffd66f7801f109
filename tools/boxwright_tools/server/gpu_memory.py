"""Predicts what each detector's runner will make of this machine's free GPU memory."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

from boxwright import sizing
from boxwright.manifest import Detector, Manifest, Serving
from boxwright.sizing import MIB, Footprint
from boxwright_client.errors import BoxwrightError

# Measured on an H200; a card with fewer cores takes less. Triton makes one of its own.
_TRITON_CONTEXT_BYTES = 530 * MIB
_RUNNER_CONTEXT_BYTES = 270 * MIB

Verdict = tuple[Literal["ok", "note", "warning", "error"], str]


def predict(
    folders: Mapping[str, Path], manifests: Mapping[str, Manifest], gpu_index: int
) -> Iterator[Verdict]:
    """A verdict for each GPU detector, as if they loaded in this order."""
    from boxwright.cuda.engines import builds_slowly
    from boxwright.cuda.footprint import free_bytes, load_engines  # needs CUDA's packages

    # This process's own context stands for the first runner's.
    free = free_bytes(gpu_index) - _TRITON_CONTEXT_BYTES
    for name, manifest in manifests.items():
        if manifest.serving.device != "gpu" or not isinstance(manifest.model, Detector):
            continue
        if builds_slowly(manifest, folders[name], gpu_index):
            yield "note", f"{name}'s need is known once its engine is built: run `boxwright engine`"
            continue
        try:
            footprint = load_engines(manifest, folders[name], gpu_index, free)[1]
            verdict, taken = judge(name, manifest.serving, footprint, free)
        except BoxwrightError as error:
            verdict, taken = ("error", f"{name}: {error}"), 0
        free -= taken + _RUNNER_CONTEXT_BYTES
        yield verdict


def judge(name: str, serving: Serving, footprint: Footprint, free: float) -> tuple[Verdict, int]:
    """The verdict on a model that fits in some form, and the bytes that it then takes."""
    choice = sizing.gpu_lanes(serving, footprint, free)
    taken = footprint.bytes_for(choice, serving)
    if shortfall := sizing.describe_shortfall(serving, footprint, choice):
        return ("warning", f"{name} {shortfall}, and {int(free) // MIB} MiB are free"), taken
    return (
        "ok",
        f"{name} runs {choice.lanes} x {choice.batch} images at once in up to {taken // MIB} MiB",
    ), taken
