"""The engines that a model's steps are served with: from the cache, or else built, checked and cached.

A *general* engine has one profile, for all batch sizes. An *exact* one has several. It is faster, but takes
longer to make, and may hold the weights once for each profile.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from boxwright import progress
from boxwright.cuda.engines import builder_process, plans, tensorrt_api
from boxwright.cuda.engines.builder_process import EngineOrder
from boxwright.cuda.engines.plan_cache import CachedEngine
from boxwright.cuda.probe import Gpu, is_switched_on
from boxwright.graph_files import GraphFiles
from boxwright.manifest import Graph, Manifest, Plan
from boxwright.sizing import MIB, cores
from boxwright_client.errors import BoxwrightError

# "off" takes a new engine on trust.
CHECK_VARIABLE = "BOXWRIGHT_ENGINE_CHECK"
# TensorRT-RTX makes the exact engine of a graph up to this size in seconds, so a first start waits for it.
_SMALL_GRAPH_BYTES = 32 * MIB
# The most of a GPU's free memory that the larger graphs' copies of their weights may take.
_COPIES_SHARE = 1 / 4
# The GPU memory that one more process needs, to make an engine beside this one.
_BUILDER_BYTES = 2048 * MIB


class FirstPlans(NamedTuple):
    plans: dict[Graph | Plan, CachedEngine]
    stopgaps: list[Graph]  # the steps that have a general engine only until their exact one is made


def engine_steps(manifest: Manifest) -> list[Graph | Plan]:
    return [step for step in (*manifest.steps, *manifest.shape_steps) if isinstance(step, Graph | Plan)]


def first_plans(
    manifest: Manifest, folder: Path, gpu: Gpu, free_bytes: float, in_a_hurry: bool
) -> FirstPlans:
    """An engine for each step. In a hurry, it does not wait for exact engines that are slow to make."""
    steps = engine_steps(manifest)
    graphs = [step for step in steps if isinstance(step, Graph)]
    slow = [step for step in graphs if _is_slow_to_make_exact(manifest, folder, step)]
    has_room = copied_bytes(manifest, folder, slow) <= _COPIES_SHARE * free_bytes
    found = find_plans(manifest, folder, [step for step in graphs if has_room or step not in slow], gpu)
    general = [step for step in slow if step not in found and (in_a_hurry or not has_room)]
    found |= find_plans(manifest, folder, general, gpu, general=True)
    missing = [step for step in steps if step not in found]
    with ExitStack() as builders:
        # Full TensorRT times its tactics on the GPU, so its builds take turns.
        if in_a_hurry and tensorrt_api.is_rtx():
            spare = int(min(cores(), free_bytes / _BUILDER_BYTES)) - 1
            further = [step for step in missing[1:] if isinstance(step, Graph) and step.constants]
            for step in further[: max(0, spare)]:
                order = EngineOrder(manifest, str(folder), [step], gpu.index, step in general)
                builders.enter_context(builder_process.running(order))
                missing.remove(step)
        found |= {step: plan_for(manifest, folder, step, gpu, step in general) for step in missing}
    # If a builder has failed, this makes its engine, or raises the reason.
    found |= {
        step: plan_for(manifest, folder, step, gpu, step in general) for step in steps if step not in found
    }
    return FirstPlans(found, general if has_room else [])


def exact_plans(
    manifest: Manifest, folder: Path, steps: Sequence[Graph], gpu: Gpu
) -> dict[Graph | Plan, CachedEngine]:
    """Has another process make these steps' exact engines, and waits for it."""
    with builder_process.running(EngineOrder(manifest, str(folder), list(steps), gpu.index, can_wait=True)):
        pass
    found = find_plans(manifest, folder, steps, gpu)
    if len(found) < len(steps):
        raise BoxwrightError("its exact engines could not be made")
    return found


def find_plans(
    manifest: Manifest, folder: Path, steps: Sequence[Graph], gpu: Gpu, general: bool = False
) -> dict[Graph | Plan, CachedEngine]:
    """The engines that are in the cache. Each is hashed, which for a large one is worth a thread."""

    def find(step: Graph) -> CachedEngine | None:
        limit, sizes = (
            plans.batch_limit(manifest, step),
            () if general else plans.exact_batches(manifest, step),
        )
        return plans.find_engine(GraphFiles.of(folder, step), limit, manifest.builder, gpu, sizes)

    with ThreadPoolExecutor() as threads:
        return {step: cached for step, cached in zip(steps, threads.map(find, steps), strict=True) if cached}


def builds_slowly(manifest: Manifest, folder: Path, gpu: Gpu) -> bool:
    """Whether a start would take minutes: full TensorRT's does, if a graph has no engine in the cache."""
    graphs = [step for step in engine_steps(manifest) if isinstance(step, Graph)]
    find = partial(find_plans, manifest, folder, graphs, gpu)
    return not tensorrt_api.is_rtx() and len(find() | find(general=True)) < len(graphs)


def copied_bytes(manifest: Manifest, folder: Path, steps: Sequence[Graph]) -> int:
    """The most that these steps' exact engines hold in weights."""
    return sum(
        (folder / step.file).stat().st_size * len(plans.exact_batches(manifest, step)) for step in steps
    )


def is_small(folder: Path, step: Graph | Plan) -> bool:
    return (folder / step.file).stat().st_size <= _SMALL_GRAPH_BYTES


def plan_for(
    manifest: Manifest, folder: Path, step: Graph | Plan, gpu: Gpu | None, general: bool = False
) -> CachedEngine:
    """The step's engine. One that is built with no GPU is checked later, when a GPU first uses it."""
    if isinstance(step, Plan):
        return CachedEngine(folder / step.file, None)
    check = partial(_check, manifest, folder, step, gpu) if gpu and is_switched_on(CHECK_VARIABLE) else None
    limit, sizes = plans.batch_limit(manifest, step), () if general else plans.exact_batches(manifest, step)
    return plans.ensure_engine(GraphFiles.of(folder, step), limit, manifest.builder, gpu, sizes, check)


def _is_slow_to_make_exact(manifest: Manifest, folder: Path, step: Graph) -> bool:
    is_quick = tensorrt_api.is_rtx() and is_small(folder, step)
    return len(plans.exact_batches(manifest, step)) > 1 and not is_quick


def _check(manifest: Manifest, folder: Path, step: Graph, gpu: Gpu, built: CachedEngine) -> None:
    from boxwright.cuda.engines import verification  # here, so that a warm start never loads ONNX Runtime

    file = GraphFiles.of(folder, step)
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
