"""Builds one detector in several precisions, and measures the speed and the accuracy of each."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from boxwright.cuda import engines
from boxwright.cuda.engines import tensorrt_api
from boxwright.cuda.probe import Gpu, find_gpus
from boxwright.manifest import Graph, Limits, Manifest, Precision, Serving
from boxwright.pipeline.source_pixels import Found
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building import sources
from boxwright_tools.building.precision import agreement, cpu_inference
from boxwright_tools.building.precision.checkset import CheckSet, open_checkset
from boxwright_tools.building.precision.conversion import for_cpu
from boxwright_tools.building.precision.options import PrecisionOptions
from boxwright_tools.building.precision.reduction import reduce_precision
from boxwright_tools.building.source_options import SourceOptions
from boxwright_tools.console import log, markdown_table
from boxwright_tools.repository.prepared_model import Prepared

_MIB = 1 << 20


@dataclass
class PrecisionRow:
    """A figure is None if it could not be measured, and `notes` say why."""

    precision: Precision
    latency_ms: float | None = None
    images_per_second: float | None = None
    gpu_memory_mib: float | None = None
    engine_mib: float | None = None
    ap: float | None = None
    ap50: float | None = None
    agreement: float | None = None
    scored_on: str | None = None
    notes: tuple[str, ...] = ()


def compare_precisions(
    source: str,
    source_options: SourceOptions,
    precisions: Sequence[Precision],
    options: PrecisionOptions,
    *,
    images: Path,
    annotations: Path | None,
    max_batch: int,
) -> list[PrecisionRow]:
    """With no `precisions`, compares FP16, and also INT8 and FP8 if there are calibration images."""
    if not precisions:
        precisions = ["fp16", "int8", "fp8"] if options.calibration else ["fp16"]
    limits = Limits(value_range=source_options.value_range)
    serving = Serving(layout="fused", device="gpu", max_batch=max_batch, limits=limits)
    checkset = open_checkset(images, annotations, serving.limits)
    prepared = sources.prepare(source, replace(source_options, trial_images=images))
    prepared = replace(prepared, manifest=structs.replace(prepared.manifest, serving=serving))
    return compare(prepared, precisions, checkset, options)


def compare(
    fp32: Prepared, precisions: Sequence[Precision], checkset: CheckSet, options: PrecisionOptions
) -> list[PrecisionRow]:
    """A row for FP32, then one for each of `precisions`. `options` apply only to INT8 and FP8."""
    if fp32.manifest.precision != "fp32" or fp32.plans:
        raise BoxwrightError("precisions can only be compared from an FP32 or FP16 graph")
    rows = [PrecisionRow(precision) for precision in dict.fromkeys(("fp32", *precisions))]
    reference: list[Found] = []
    for row in rows:
        asked = options if row.precision in ("int8", "fp8") else PrecisionOptions(skip_photos=True)
        try:
            prepared = reduce_precision(fp32, replace(asked, precision=row.precision))
        except BoxwrightError as error:
            row.notes += (str(error),)
            continue
        results = _detect(prepared, checkset, row, _measure_engines(prepared, row))
        reference = reference or results
        classifies = fp32.manifest.detector.classifies
        if any(agreement.confident_count(found, classifies) for found in reference):
            row.agreement = 1 - agreement.disagreement(zip(reference, results, strict=True), classifies)
        if checkset.annotations:
            row.ap, row.ap50 = checkset.score(results, fp32.manifest.detector).box[:2]
    return rows


def as_table(rows: Sequence[PrecisionRow], batch: int) -> str:
    def cell(value: float | None, digits: int) -> str:
        return "not measured" if value is None else f"{value:,.{digits}f}"

    table = [
        {
            "Precision": row.precision,
            "ms at batch 1": cell(row.latency_ms, 2),
            f"Images/s at batch {batch}": cell(row.images_per_second, 0),
            "GPU MiB": cell(row.gpu_memory_mib, 0),
            "Engine MiB": cell(row.engine_mib, 1),
            "AP": cell(row.ap, 4),
            "AP50": cell(row.ap50, 4),
            "Agreement": cell(row.agreement, 3),
            "Scored on": row.scored_on or "",
        }
        for row in rows
    ]
    reasons = dict.fromkeys(note for row in rows for note in row.notes)
    notes = [f"{', '.join(row.precision for row in rows if note in row.notes)}: {note}" for note in reasons]
    return "\n".join([markdown_table(table), *([""] if notes else []), *notes])


def _measure_engines(prepared: Prepared, row: PrecisionRow) -> Gpu | None:
    """Fill in what this machine can measure. Returns the GPU if the model runs on it."""
    manifest = prepared.manifest
    with cpu_inference.saved(prepared) as folder:
        try:
            gpu = _activate_gpu()
        except BoxwrightError as error:
            row.notes += (str(error),)
            with suppress(BoxwrightError):
                if tensorrt_api.is_rtx():
                    row.engine_mib = _size_mib(_plans(manifest, folder, None))
            return None
        try:
            _measure_on_gpu(manifest, folder, gpu, row)
        except BoxwrightError as error:
            row.notes += (str(error),)
            return None
    return gpu


def _activate_gpu() -> Gpu:
    gpu = find_gpus()[0]
    from boxwright.cuda.stream import CudaStream  # needs CUDA's packages

    CudaStream(gpu.index).activate()
    return gpu


def _measure_on_gpu(manifest: Manifest, folder: Path, gpu: Gpu, row: PrecisionRow) -> None:
    from boxwright.cuda.timing import time_network  # needs CUDA's packages

    log.print(f"timing {row.precision} on {gpu.name}")
    plans, batch = _plans(manifest, folder, gpu), manifest.serving.largest_lane_batch
    row.engine_mib = _size_mib(plans)
    single, full = time_network(manifest, folder, [1, batch])
    row.latency_ms, row.images_per_second = single * 1000, batch / full
    working_bytes = sum(engines.load_engine(plan, manifest.builder).device_memory_size_v2 for plan in plans)
    row.gpu_memory_mib = row.engine_mib + working_bytes / _MIB


def _plans(manifest: Manifest, folder: Path, gpu: Gpu | None) -> list[Path]:
    graphs = (step for step in manifest.steps if isinstance(step, Graph))
    return [engines.plan_for(manifest, folder, step, gpu).plan for step in graphs]


def _size_mib(plans: Sequence[Path]) -> float:
    return sum(plan.stat().st_size for plan in plans) / _MIB


def _detect(prepared: Prepared, checkset: CheckSet, row: PrecisionRow, gpu: Gpu | None) -> list[Found]:
    row.scored_on = f"{gpu.name}, {tensorrt_api.version()}" if gpu else "CPU, ONNX Runtime"
    doing = f"scoring {row.precision}"
    return checkset.detect(prepared, doing, "gpu") if gpu else checkset.detect(for_cpu(prepared), doing)
