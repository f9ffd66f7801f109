import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from boxwright_tools.cli import precision_flags, source_flags
from boxwright_tools.cli.precision_flags import PrecisionName
from boxwright_tools.console import out


def command(
    source: source_flags.Source,
    images: Annotated[Path, typer.Option(metavar="DIR", help="The images to score on.")],
    annotations: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Their COCO annotations, for AP.")
    ] = None,
    precision: Annotated[
        list[PrecisionName] | None,
        typer.Option(
            case_sensitive=False,
            help="What to set beside fp32; repeatable. Default: fp16, and with --calibration all.",
        ),
    ] = None,
    max_batch: Annotated[int, typer.Option(min=1, max=1024, help="The batch size for throughput.")] = 32,
    family: source_flags.Family = None,
    size: source_flags.Size = None,
    labels: source_flags.Labels = None,
    keypoints: source_flags.Keypoints = None,
    oriented: source_flags.Oriented = False,
    skip_checks: source_flags.SkipChecks = False,
    value_range: source_flags.ValueRangeFlag = None,
    calibration: precision_flags.Calibration = None,
    calibration_method: precision_flags.CalibrationMethod = precision_flags.DEFAULT_METHOD,
    max_loss: precision_flags.MaxLoss = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the rows as JSON.")] = False,
) -> None:
    """Compare a detector's speed, memory and accuracy in each precision."""
    from boxwright_tools.building.precision import PrecisionOptions
    from boxwright_tools.building.precision_table import as_table, compare_precisions

    if not calibration and {PrecisionName.int8, PrecisionName.fp8}.intersection(precision or ()):
        raise typer.BadParameter("int8 and fp8 need --calibration DIR", param_hint="--precision")
    rows = compare_precisions(
        source,
        source_flags.source_options(
            family=family,
            size=size,
            labels=labels,
            skip_checks=skip_checks,
            keypoints=keypoints,
            oriented=oriented,
            value_range=value_range,
        ),
        [name.value for name in precision or ()],
        PrecisionOptions(calibration=calibration, method=calibration_method, max_loss=max_loss),
        images=images,
        annotations=annotations,
        max_batch=max_batch,
    )
    out.print(json.dumps(list(map(asdict, rows))) if as_json else as_table(rows, max_batch))
