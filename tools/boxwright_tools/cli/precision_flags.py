"""The precision and builder flags that commands share. Light enough to import for `--help`."""

import re
from collections.abc import Sequence
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

if TYPE_CHECKING:
    from boxwright.manifest import BuilderOptions

_SHAPE = r"([0-9]{1,9}(?:x[0-9]{1,9})*)"
_SHAPE_RANGE = re.compile(rf"(.+)={_SHAPE}:{_SHAPE}:{_SHAPE}", re.IGNORECASE)


class PrecisionName(str, Enum):  # Typer cannot repeat a flag whose type is a Literal.
    fp32 = "fp32"
    fp16 = "fp16"
    int8 = "int8"
    fp8 = "fp8"


MethodName = Literal["minmax", "entropy", "percentile"]


DEFAULT_METHOD: MethodName = "percentile"


def _precision_option(text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Precision", **settings)


def _builder_option(text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="TensorRT builder", **settings)


PrecisionFlag = Annotated[
    PrecisionName | None,
    _precision_option(
        "Default: fp16 for a detector on a GPU, otherwise the source's own.", case_sensitive=False
    ),
]
Calibration = Annotated[
    Path | None,
    _precision_option(
        "Ordinary images like those to be served. int8 and fp8 need them, and the checks use them.",
        metavar="DIR",
    ),
]
CalibrationMethod = Annotated[
    MethodName, _precision_option("How each tensor's range is chosen.", case_sensitive=False)
]
CheckImages = Annotated[
    Path | None,
    _precision_option(
        "Images that show the model's objects, on which to check its recipe and compare it with FP32. "
        "Default: the calibration images.",
        metavar="DIR",
    ),
]
Annotations = Annotated[
    Path | None, _precision_option("COCO annotations of those images, to compare by AP.", metavar="FILE")
]
MaxLoss = Annotated[
    float | None,
    _precision_option(
        "The build fails if it loses more: AP with --annotations, otherwise agreement with FP32.",
        min=0,
        max=1,
    ),
]
KeepFp32 = Annotated[
    list[str] | None,
    _precision_option(
        "Keep the layers whose names match, such as '/model.22/*', in FP32. May be repeated.",
        metavar="PATTERN",
    ),
]
KeepFp16 = Annotated[
    list[str] | None,
    _precision_option("Do not quantise the layers whose names match. May be repeated.", metavar="PATTERN"),
]

WorkspaceMib = Annotated[int | None, _builder_option("Limit on scratch memory.", min=1, max=1 << 30)]
UsualBatch = Annotated[
    int | None, _builder_option("The batch size to optimise for. Default: the runner's batch.", min=1)
]
Shapes = Annotated[
    list[str] | None,
    _builder_option(
        "With --tensors, the range of an input whose sides vary, each like 1x3x640x640. Repeatable.",
        "--shape",
        metavar="INPUT=SMALLEST:USUAL:LARGEST",
    ),
]
SparseWeights = Annotated[
    bool, _builder_option("Use sparse kernels where weights are pruned 2:4.", "--sparse-weights")
]
Plugins = Annotated[
    list[Path] | None,
    _builder_option(
        "A plugin library, by its path on the server, which runs its code. May be repeated.",
        "--plugin",
        metavar="LIBRARY",
    ),
]
DlaCore = Annotated[int | None, _builder_option("Run on this DLA core, with GPU fallback.", min=0)]


def builder_options(
    shapes: Sequence[str] | None = None, plugins: Sequence[Path] | None = None, **flags: Any
) -> "BuilderOptions":
    """The other `flags` are fields of `BuilderOptions`."""
    from boxwright.manifest import BuilderOptions, ShapeRange

    ranges = {}
    for text in shapes or ():
        if not (parts := _SHAPE_RANGE.fullmatch(text.strip())):
            example = "images=1x3x320x320:8x3x640x640:8x3x1280x1280"
            raise typer.BadParameter(f"{text!r} is not like {example}", param_hint="--shape")
        name, *corners = parts.groups()
        ranges[name] = ShapeRange(*(tuple(map(int, corner.lower().split("x"))) for corner in corners))
    libraries = tuple(str(path.expanduser().absolute()) for path in plugins or ())
    return BuilderOptions(shapes=ranges, plugin_libraries=libraries, **flags)
