"""A source built in each precision, for `boxwright precisions` to set side by side."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from boxwright.manifest import Limits, Precision, Serving
from boxwright_tools.building import sources
from boxwright_tools.building.precision import PrecisionOptions, comparison
from boxwright_tools.building.precision.checkset import open_checkset
from boxwright_tools.building.source_options import SourceOptions


def compare_precisions(
    source: str,
    source_options: SourceOptions,
    precisions: Sequence[Precision],
    options: PrecisionOptions,
    *,
    images: Path,
    annotations: Path | None,
    max_batch: int,
) -> list[comparison.Row]:
    """With no `precisions`, all that `options` allow: the quantised ones need calibration images."""
    if not precisions:
        precisions = ["fp16", "int8", "fp8"] if options.calibration else ["fp16"]
    limits = Limits(value_range=source_options.value_range)
    serving = Serving(layout="fused", device="gpu", max_batch=max_batch, limits=limits)
    checkset = open_checkset(images, annotations, serving.limits)
    prepared = sources.prepare(source, replace(source_options, trial_images=images))
    prepared = replace(prepared, manifest=structs.replace(prepared.manifest, serving=serving))
    return comparison.compare(prepared, precisions, checkset, options)
