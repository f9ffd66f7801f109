"""The precision and builder flags that commands share. Light enough to import for `--help`."""

import re
from collections.abc import Sequence
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from boxwright.manifest import BuilderOptions

_PRECISION = "Precision"
_BUILDER = "TensorRT builder"
_SHAPE = r"([0-9]{1,9}(?:x[0-9]{1,9})*)"
_SHAPE_RANGE = re.compile(rf"(.+)={_SHAPE}:{_SHAPE}:{_SHAPE}", re.IGNORECASE)


class PrecisionName(str, Enum):
    fp32 = "fp32"
    fp16 = "fp16"
    int8 = "int8"
    fp8 = "fp8"


class MethodName(str, Enum):
    minmax = "minmax"
    entropy = "entropy"
    percentile = "percentile"


DEFAULT_METHOD = MethodName.percentile

PrecisionFlag = Annotated[
    PrecisionName | None,
    typer.Option(
        "--precision",
        case_sensitive=False,
        help="Default: fp16 for a detector on a GPU, otherwise the source's own.",
        rich_help_panel=_PRECISION,
    ),
]
Calibration = Annotated[
    Path | None,
    typer.Option(
        "--calibration",
        metavar="DIR",
        help="Ordinary images like those to be served. int8 and fp8 need them, and the checks use them.",
        rich_help_panel=_PRECISION,
    ),
]
CalibrationMethod = Annotated[
    MethodName,
    typer.Option(
        "--calibration-method",
        case_sensitive=False,
        help="How each tensor's range is chosen.",
        rich_help_panel=_PRECISION,
    ),
]
CheckImages = Annotated[
    Path | None,
    typer.Option(
        "--check-images",
        metavar="DIR",
        help="Images that show the model's objects, on which to check its recipe and compare it with FP32. "
        "Default: the calibration images.",
        rich_help_panel=_PRECISION,
    ),
]
Annotations = Annotated[
    Path | None,
    typer.Option(
        "--annotations",
        metavar="FILE",
        help="COCO annotations of those images, to compare by AP.",
        rich_help_panel=_PRECISION,
    ),
]
MaxLoss = Annotated[
    float | None,
    typer.Option(
        "--max-loss",
        min=0,
        max=1,
        help="The build fails if it loses more: AP with --annotations, otherwise agreement with FP32.",
        rich_help_panel=_PRECISION,
    ),
]
KeepFp32 = Annotated[
    list[str] | None,
    typer.Option(
        "--keep-fp32",
        metavar="PATTERN",
        help="Keep the layers whose names match, such as '/model.22/*', in FP32. May be repeated.",
        rich_help_panel=_PRECISION,
    ),
]
KeepFp16 = Annotated[
    list[str] | None,
    typer.Option(
        "--keep-fp16",
        metavar="PATTERN",
        help="Do not quantise the layers whose names match. May be repeated.",
        rich_help_panel=_PRECISION,
    ),
]

WorkspaceMib = Annotated[
    int | None,
    typer.Option(
        "--workspace-mib", min=1, max=1 << 30, help="Limit on scratch memory.", rich_help_panel=_BUILDER
    ),
]
UsualBatch = Annotated[
    int | None,
    typer.Option(
        "--usual-batch",
        min=1,
        help="The batch size to optimise for. Default: the runner's batch.",
        rich_help_panel=_BUILDER,
    ),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="INPUT=SMALLEST:USUAL:LARGEST",
        help="With --tensors, the range of an input whose sides vary, each like 1x3x640x640. Repeatable.",
        rich_help_panel=_BUILDER,
    ),
]
TimingCache = Annotated[
    bool,
    typer.Option("--timing-cache", hidden=True),  # released; full TensorRT now always has one
]
SparseWeights = Annotated[
    bool,
    typer.Option(
        "--sparse-weights", help="Use sparse kernels where weights are pruned 2:4.", rich_help_panel=_BUILDER
    ),
]
Plugins = Annotated[
    list[Path] | None,
    typer.Option(
        "--plugin",
        metavar="LIBRARY",
        help="A plugin library, by its path on the server, which runs its code. May be repeated.",
        rich_help_panel=_BUILDER,
    ),
]
DlaCore = Annotated[
    int | None,
    typer.Option(
        "--dla-core", min=0, help="Run on this DLA core, with GPU fallback.", rich_help_panel=_BUILDER
    ),
]


def builder_options(
    *,
    workspace_mib: int | None = None,
    usual_batch: int | None = None,
    shapes: Sequence[str] | None = None,
    timing_cache: bool = False,
    sparse_weights: bool = False,
    plugins: Sequence[Path] | None = None,
    dla_core: int | None = None,
) -> "BuilderOptions":
    from boxwright.manifest import BuilderOptions, ShapeRange

    ranges = {}
    for text in shapes or ():
        if not (parts := _SHAPE_RANGE.fullmatch(text.strip())):
            example = "images=1x3x320x320:8x3x640x640:8x3x1280x1280"
            raise typer.BadParameter(f"{text!r} is not like {example}", param_hint="--shape")
        name, *corners = parts.groups()
        ranges[name] = ShapeRange(*(tuple(map(int, corner.lower().split("x"))) for corner in corners))
    return BuilderOptions(
        workspace_mib=workspace_mib,
        usual_batch=usual_batch,
        shapes=ranges,
        timing_cache=timing_cache,
        sparse_weights=sparse_weights,
        plugin_libraries=tuple(str(path.expanduser().absolute()) for path in plugins or ()),
        dla_core=dla_core,
    )
