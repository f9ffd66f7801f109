"""The engine that a model's step is served with: from the cache, or else built, checked and cached."""

from functools import partial
from pathlib import Path

from boxwright import progress
from boxwright.cuda.engines import plans, tensorrt_api
from boxwright.cuda.engines.plan_cache import CachedEngine
from boxwright.cuda.probe import Gpu, is_switched_on
from boxwright.manifest import Graph, Manifest, Plan
from boxwright_client.errors import BoxwrightError

# "off" takes a new engine on trust.
CHECK_VARIABLE = "BOXWRIGHT_ENGINE_CHECK"


def plan_for(manifest: Manifest, folder: Path, step: Graph | Plan, gpu: Gpu | None) -> CachedEngine:
    """The step's engine. One that is built with no GPU is checked later, when a GPU first uses it."""
    file = folder / step.file
    if isinstance(step, Plan):
        return CachedEngine(file, None)
    check = partial(_check, manifest, folder, step, gpu) if gpu and is_switched_on(CHECK_VARIABLE) else None
    limit, sizes = plans.batch_limit(manifest, step), plans.exact_batches(manifest, file, step)
    return plans.ensure_engine(file, limit, manifest.builder, gpu, sizes, check)


def _check(manifest: Manifest, folder: Path, step: Graph, gpu: Gpu, built: CachedEngine) -> None:
    from boxwright.cuda.engines import verification  # here, so that a warm start never loads ONNX Runtime

    file = folder / step.file
    try:
        with progress.reporting(f"checking the engine of {file}"):
            comparisons = list(verification.compare_engine(manifest, folder, step, built, gpu.index))
    except verification.NoReferenceError as error:
        progress.say(f"the engine of {file} is not checked, since {error}")
        return
    worst = max(comparisons, key=verification.EngineComparison.share_of_tolerance)
    if not worst.agrees:
        remedy = "" if manifest.precision == "fp32" else "build with --precision fp32, or "
        raise BoxwrightError(
            f"{tensorrt_api.version()} built a wrong engine of {file} for {gpu}: {worst}. It is not kept: "
            f"{remedy}try another version of TensorRT, and report this with `boxwright doctor --self-test`. "
            f"{CHECK_VARIABLE}=off serves it all the same"
        )
    progress.say(f"the engine of {file} passed its check: {worst}")
