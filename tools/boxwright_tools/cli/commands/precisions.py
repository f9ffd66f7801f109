import json
from dataclasses import asdict, replace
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
    calibration: precision_flags.Calibration = None,
    calibration_method: precision_flags.CalibrationMethod = precision_flags.DEFAULT_METHOD,
    max_loss: precision_flags.MaxLoss = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the rows as JSON.")] = False,
) -> None:
    """Compare a detector's speed, memory and accuracy in each precision."""
    from msgspec import structs

    from boxwright.manifest import Serving
    from boxwright_tools import sources
    from boxwright_tools.precision import PrecisionOptions, comparing
    from boxwright_tools.precision.checkset import open_checkset

    quantised = [PrecisionName.int8, PrecisionName.fp8]
    chosen = precision or [PrecisionName.fp16, *(quantised if calibration else [])]
    if not calibration and any(name in quantised for name in chosen):
        raise typer.BadParameter("int8 and fp8 need --calibration DIR", param_hint="--precision")
    serving = Serving(layout="fused", device="gpu", max_batch=max_batch)
    checkset = open_checkset(images, annotations, serving.limits)
    prepared = sources.prepare(source, source_flags.source_options(family, size, labels))
    prepared = replace(prepared, manifest=structs.replace(prepared.manifest, serving=serving))
    options = PrecisionOptions(calibration=calibration, method=calibration_method.value, max_loss=max_loss)
    rows = comparing.compare(prepared, [name.value for name in chosen], checkset, options)
    out.print(json.dumps(list(map(asdict, rows))) if as_json else comparing.as_table(rows, max_batch))
