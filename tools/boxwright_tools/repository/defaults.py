"""How a model is served unless the user or `tune` says otherwise."""

import math
import os
from typing import Literal

from msgspec.structs import replace

from boxwright.manifest import Detector, Device, Layout, Limits, Manifest, Plan, RoiAlign, Serving, Stage
from boxwright_client.errors import BoxwrightError
from boxwright_tools.prepared import Prepared

Target = Literal["server", "jetson"]

_GPU_INSTANCES: dict[Stage, int] = {
    "fused": 8,
    "tensors": 2,
    "preprocess": 3,
    "engine": 2,
    "postprocess": 2,
    "masks": 2,
}
# With fewer cores than this, the counts above shrink in proportion: every instance is a busy process.
_CORES_FOR_ALL_INSTANCES = 16
# One decodes, one is in the network, and one waits to follow it.
_LANES = 3
# These get a second network, which fills the gaps that a small one's short kernels leave on the GPU.
_SMALL_NETWORK_LANES = 4
# Two networks outrun the usual number of workers, and behind a hub a worker takes no GPU memory.
_SMALL_NETWORK_WORKERS = 12
_GPU_BATCH = 32
# A batch costs the GPU about 0.7 ms beyond its images' work, which only a network this small notices.
_SMALL_NETWORK_BATCH = 64
_SMALL_NETWORK_BYTES = 20_000_000
_CPU_BATCH = 8
_JETSON_BATCH = 4
# The batch sizes above suit a network of this many pixels. Larger ones get smaller batches.
_USUAL_PIXELS = 640 * 640
_HEAVY_BATCH_DIVISOR = 8
_HEAVY_INSTANCES = 2
_JETSON_LIMITS = Limits(decode_budget_bytes=64_000_000)


def default_serving(
    layout: Layout | None,
    device: Device,
    target: Target,
    max_batch: int | None,
    model: Prepared | Manifest,
    allow_hub: bool = True,
) -> Serving:
    """`layout` and `max_batch` are the user's choices, or None where there was none."""
    manifest = model.manifest if isinstance(model, Prepared) else model
    if target == "jetson" and layout == "ensemble":
        raise BoxwrightError("Jetson cannot pass GPU tensors between ensemble steps: use the fused layout")
    if device == "cpu" and any(isinstance(step, Plan) for step in manifest.steps):
        raise BoxwrightError(
            "a TensorRT engine runs only on a GPU: use --device gpu, or build from the ONNX file"
        )
    if target == "jetson":
        batch = _batch(max_batch, _JETSON_BATCH, manifest)
        return Serving(layout="fused", device=device, target=target, max_batch=batch, limits=_JETSON_LIMITS)
    on_gpu = device == "gpu"
    gpu_batch = _SMALL_NETWORK_BATCH if layout == "fused" and _is_small(model) else _GPU_BATCH
    serving = Serving(
        layout=layout or "ensemble",
        device=device,
        max_batch=_batch(max_batch, gpu_batch if on_gpu else _CPU_BATCH, manifest),
        # On the CPU one instance is enough, because ONNX Runtime spreads a batch over every core.
        instances=_gpu_instances(manifest) if on_gpu else {},
    )
    lanes = default_lanes(serving, model) if allow_hub else 0
    workers: dict[Stage, int] = (
        {"fused": _for_cores(_SMALL_NETWORK_WORKERS)} if lanes == _SMALL_NETWORK_LANES else {}
    )
    return replace(serving, lanes=lanes, instances={**serving.instances, **workers})


def default_lanes(serving: Serving, model: Prepared | Manifest) -> int:
    """The hub and the favoured worker hold a network each, so two workers would save nothing by a hub."""
    manifest = model.manifest if isinstance(model, Prepared) else model
    is_fused = serving.layout == "fused" and isinstance(manifest.model, Detector)
    if not is_fused or serving.device != "gpu" or serving.instances.get("fused", 1) <= 2:
        return 0
    # Whoever asks for smaller batches is usually short of memory, which a second network would take.
    return _SMALL_NETWORK_LANES if _is_small(model) and serving.max_batch >= _SMALL_NETWORK_BATCH else _LANES


def _batch(chosen: int | None, usual: int, manifest: Manifest) -> int:
    # A ready engine arrives with its own limit in the manifest.
    has_limit = any(isinstance(step, Plan) and step.batched for step in manifest.steps)
    limit = manifest.serving.max_batch if has_limit else math.inf
    if chosen is None:
        return int(min(limit, _scaled_batch(usual, manifest)))
    if chosen < 1:
        raise BoxwrightError(f"the largest batch must be 1 or more, not {chosen}")
    if chosen > limit:
        raise BoxwrightError(f"this engine takes batches of up to {limit}, not {chosen}")
    return chosen


def _scaled_batch(usual: int, manifest: Manifest) -> int:
    if not isinstance(manifest.model, Detector):
        return usual
    recipe = manifest.model.recipe
    batch = max(1, usual // _HEAVY_BATCH_DIVISOR) if _is_heavy(manifest) else usual
    while batch > 1 and batch * recipe.height * recipe.width > usual * _USUAL_PIXELS:
        batch //= 2
    return batch


def _gpu_instances(manifest: Manifest) -> dict[Stage, int]:
    most = _HEAVY_INSTANCES if _is_heavy(manifest) else math.inf
    return {stage: int(min(most, _for_cores(count))) for stage, count in _GPU_INSTANCES.items()}


def _for_cores(instances: int) -> int:
    share = min(1.0, len(os.sched_getaffinity(0)) / _CORES_FOR_ALL_INSTANCES)
    return max(1, round(instances * share))


def _is_small(model: Prepared | Manifest) -> bool:
    """A box detector of the nano class, judged by its weights as exported."""
    if not isinstance(model, Prepared) or model.plans:
        return False
    detector = model.manifest.model
    weights = sum(graph.ByteSize() for graph in model.graphs.values())
    return isinstance(detector, Detector) and not detector.masks and weights < _SMALL_NETWORK_BYTES


def _is_heavy(manifest: Manifest) -> bool:
    """Two-stage networks and whole-picture masks hold hundreds of megabytes for each image."""
    model = manifest.model
    two_stage = any(isinstance(step, RoiAlign) for step in manifest.steps)
    return two_stage or (isinstance(model, Detector) and model.masks not in (None, "prototypes"))
