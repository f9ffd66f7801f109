"""How a model is served unless the user or `tune` says otherwise."""

import math
from typing import Literal

from msgspec.structs import replace

from boxwright.manifest import Detector, Device, Layout, Limits, Manifest, Plan, RoiAlign, Serving, Stage
from boxwright_client.errors import BoxwrightError
from boxwright_tools.repository.prepared_model import Prepared

Target = Literal["server", "jetson"]

# Triton instances for each step. They are small, and idle ones cost no time, so every machine gets as many.
_GPU_INSTANCES: dict[Stage, int] = {
    "fused": 10,
    "tensors": 2,
    "preprocess": 4,
    "engine": 2,
    "postprocess": 6,
    "masks": 2,
}
# Triton's `max_batch_size`, which also limits a request. The runner regroups images into its own batches.
_GPU_BATCH = 32
_SMALL_NETWORK_BATCH = 64
_SMALL_NETWORK_BYTES = 20_000_000
_CPU_BATCH = 8
_JETSON_BATCH = 4
# The batch sizes above suit a network of this many pixels. Larger ones get smaller batches.
_USUAL_PIXELS = 640 * 640
_HEAVY_BATCH_DIVISOR = 8
_HEAVY_INSTANCES = 4
_JETSON_LIMITS = Limits(decode_budget_bytes=64_000_000, max_queue_bytes=128_000_000)


def default_serving(
    layout: Layout | None, device: Device, target: Target, max_batch: int | None, model: Prepared
) -> Serving:
    """`layout` and `max_batch` are the user's choices, or None."""
    manifest = model.manifest
    if target == "jetson" and layout == "ensemble":
        raise BoxwrightError("Jetson cannot pass GPU tensors between ensemble steps: use the fused layout")
    if device == "cpu" and any(isinstance(step, Plan) for step in manifest.steps):
        raise BoxwrightError(
            "a TensorRT engine runs only on a GPU: use --device gpu, or build from the ONNX file"
        )
    if target == "jetson":
        batch = _max_batch(max_batch, _JETSON_BATCH, manifest)
        serving = Serving(
            layout="fused", device=device, target=target, max_batch=batch, limits=_JETSON_LIMITS
        )
    else:
        on_gpu = device == "gpu"
        gpu_batch = _SMALL_NETWORK_BATCH if layout == "fused" and _is_small(model) else _GPU_BATCH
        serving = Serving(
            layout=layout or "ensemble",
            device=device,
            max_batch=_max_batch(max_batch, gpu_batch if on_gpu else _CPU_BATCH, manifest),
            # On the CPU, one instance keeps up with the network.
            instances=_gpu_instances(manifest) if on_gpu else {},
        )
    return replace(serving, lane_batch=max_batch or 0)


def _max_batch(chosen: int | None, usual: int, manifest: Manifest) -> int:
    # A ready engine cannot take more than the batch that it was built for, which its manifest records.
    has_limit = any(isinstance(step, Plan) and step.batched for step in manifest.steps)
    limit = manifest.serving.max_batch if has_limit else math.inf
    if chosen is None:
        return int(min(limit, _batch_for_network_size(usual, manifest)))
    if chosen < 1:
        raise BoxwrightError(f"the largest batch must be 1 or more, not {chosen}")
    if chosen > limit:
        raise BoxwrightError(f"this engine takes batches of up to {limit}, not {chosen}")
    return chosen


def _batch_for_network_size(usual: int, manifest: Manifest) -> int:
    if not isinstance(manifest.model, Detector):
        return usual
    recipe = manifest.model.recipe
    batch = max(1, usual // _HEAVY_BATCH_DIVISOR) if _needs_much_memory(manifest) else usual
    while batch > 1 and batch * recipe.height * recipe.width > usual * _USUAL_PIXELS:
        batch //= 2
    return batch


def _gpu_instances(manifest: Manifest) -> dict[Stage, int]:
    most = _HEAVY_INSTANCES if _needs_much_memory(manifest) else math.inf
    return {stage: int(min(most, count)) for stage, count in _GPU_INSTANCES.items()}


def _is_small(model: Prepared) -> bool:
    """Whether it is a detector without masks, of about YOLOv8n's size, judged by its exported weights."""
    if model.plans:
        return False
    detector = model.manifest.model
    weights = sum(graph.ByteSize() for graph in model.graphs.values())
    return isinstance(detector, Detector) and not detector.serves_masks and weights < _SMALL_NETWORK_BYTES


def _needs_much_memory(manifest: Manifest) -> bool:
    """Two-stage networks and whole-picture masks hold hundreds of megabytes for each image."""
    model = manifest.model
    two_stage = any(isinstance(step, RoiAlign) for step in manifest.steps)
    return two_stage or (isinstance(model, Detector) and model.masks not in (None, "prototypes"))
