"""The flags that describe a source, for `build` and `inspect`. Light enough to import for `--help`."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

if TYPE_CHECKING:
    from boxwright_client.pixel_values import ValueRange
    from boxwright_tools.building.chains import StageOptions
    from boxwright_tools.building.source_options import SourceOptions

_LARGEST_SIDE = 8192
_TIMES = "[xX*,\N{MULTIPLICATION SIGN}]"


FamilyName = Literal[
    "yolov5",
    "yolov6",
    "yolov7",
    "yolov8",
    "yolo-e2e",
    "yolox",
    "yolo-nas",
    "rtmdet",
    "detr",
    "rtdetr",
    "rfdetr",
    "paddle",
    "yunet",
    "maskrcnn",
    "classifier",
    "text",
    "embedding",
]
ResizeName = Literal["fit", "stretch", "cover", "fit_height"]
RoundingName = Literal["half_even", "half_up", "down"]
InterpolationName = Literal["bilinear", "bicubic", "antialiased", "antialiased_bicubic"]
PlacementName = Literal["centre", "centre_half_even", "top_left"]
OrderName = Literal["rgb", "bgr"]
MaskRuleName = Literal["torchvision", "mmdetection", "zoo"]


def _recipe_option(text: str, metavar: str | None = None, **settings: Any) -> Any:
    return typer.Option(
        help=text, metavar=metavar, rich_help_panel="Recipe (default: the family's)", **settings
    )


def _then_option(metavar: str, text: str, **settings: Any) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Stages", **settings)


def _text_option(*flags: str, **settings: Any) -> Any:
    return typer.Option(*flags, rich_help_panel="Text readers", **settings)


Source = Annotated[
    str,
    typer.Argument(
        help="An ONNX file, a Hugging Face or timm model name, a Paddle inference folder, "
        "a torchvision checkpoint or a TensorRT engine."
    ),
]
Family = Annotated[
    FamilyName | None, typer.Option(case_sensitive=False, help="Needed where the file does not tell.")
]
Size = Annotated[
    str | None, typer.Option(metavar="HxW", help="The network's only size, if the export leaves it open.")
]
Labels = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="Class names as text, JSON, YAML or COCO; or the word coco."),
]
SkipChecks = Annotated[
    bool, typer.Option("--skip-checks", help="Trust the export's shapes, without trying it on photos.")
]
MultiLabel = Annotated[
    bool | None,
    typer.Option(
        "--multi-label/--one-label",
        help="Whether a box or a classifier's picture can have several labels. Default: the family's way.",
        show_default=False,
    ),
]
Keypoints = Annotated[
    str | None,
    typer.Option(metavar="PxC", help="For a pose export that does not say: its points and their columns."),
]
Oriented = Annotated[
    bool, typer.Option("--oriented", help="For an export of oriented boxes that does not say.")
]
Resize = Annotated[ResizeName | None, _recipe_option("Pad the picture, stretch it, or crop a classifier's.")]
ShortSide = Annotated[
    int | None, _recipe_option("With cover, the short side before the crop.", min=1, max=_LARGEST_SIDE)
]
Margin = Annotated[int | None, _recipe_option("With fit, shrink the picture by this at each edge.", min=0)]
Rounding = Annotated[RoundingName | None, _recipe_option("How the resized sides become whole pixels.")]
Interpolation = Annotated[InterpolationName | None, _recipe_option("The antialiased ones are Pillow's.")]
Placement = Annotated[PlacementName | None, _recipe_option("Where the picture sits in the padding or crop.")]
Pad = Annotated[str | None, _recipe_option("The padding's colour, 0-255.", "R,G,B")]
ChannelOrder = Annotated[OrderName | None, _recipe_option("The order that the network takes.")]
Mean = Annotated[str | None, _recipe_option("Subtracted from 0-255 values, in the network's order.", "A,B,C")]
Std = Annotated[str | None, _recipe_option("What they are then divided by; 255 gives 0-1.", "A,B,C")]
MaskRule = Annotated[MaskRuleName | None, _recipe_option("Whose way to paste a Mask R-CNN's masks.")]
AnchorSizes = Annotated[
    str | None,
    _recipe_option("A Mask R-CNN checkpoint's, finest level first. Default: 32,64,128,256,512.", "A,B,..."),
]
AnchorRatios = Annotated[
    str | None, _recipe_option("Those anchors' heights over their widths. Default: 0.5,1,2.", "A,B,...")
]
ValueRangeFlag = Annotated[
    str | None,
    _recipe_option(
        "The values that become black and white in 16-bit, signed and float files. "
        "auto takes each picture's own.",
        "auto|LOW:HIGH",
    ),
]
EngineIou = Annotated[
    float | None,
    typer.Option(
        min=0,
        max=1,
        help="The IoU threshold of a ready engine's NMS, if that is not EfficientNMS_TRT.",
    ),
]
EngineScore = Annotated[float | None, typer.Option(min=0, max=1, help="The score threshold of that NMS.")]
PromptTemplate = Annotated[
    str | None,
    typer.Option(
        metavar="TEXT",
        help="For a model that reads text: the words around a prompt. Default: 'a photo of a {}'.",
    ),
]
MaxPrompts = Annotated[
    int | None,
    typer.Option(
        min=1, max=4096, help="The most prompts in a request to it. Default: 256, or all of --labels if more."
    ),
]
Then = Annotated[
    list[str] | None,
    _then_option(
        "[NAME=]SOURCE[@TARGET,...]",
        "Run this source, or a built REPO/NAME, on these labels' or earlier stages' objects; repeatable.",
    ),
]
ThenFor = Annotated[list[str] | None, _then_option("LABEL,...", "The targets of the stage that has no name.")]
ThenLabels = Annotated[str | None, _then_option("FILE", "The class names of the stage that has no name.")]
ThenLimit = Annotated[
    int | None,
    _then_option(
        "N",
        "The most objects of a picture for each stage. Default: 1,000, or 100 for a detector.",
        min=1,
        max=10_000,
    ),
]
Alphabet = Annotated[
    str | None,
    _text_option(metavar="TEXT|FILE", help="Its characters in order, or a file with one on each line."),
]
Blank = Annotated[
    str | None,
    _text_option(metavar="CHARACTER", help="The one in the alphabet that stands for no character."),
]
Ctc = Annotated[
    bool | None,
    _text_option(
        "--ctc/--slots",
        help="Whether a character that repeats from step to step counts once. Default: by its shapes.",
        show_default=False,
    ),
]


def source_options(**flags: Any) -> "SourceOptions":
    """Each flag is named as a field of `SourceOptions` or of `Recipe`, and is None if it was not given."""
    from boxwright.manifest import Recipe
    from boxwright_tools.building.source_options import SourceOptions

    given = {name: value for name, value in flags.items() if value is not None}
    given |= {name: parse(given[name]) for name, parse in _PARSERS.items() if name in given}
    recipe = {name: given.pop(name) for name in Recipe.__struct_fields__ if name in given}
    return SourceOptions(recipe=recipe, **given)


def stage_options(
    then: str | list[str] | None, then_for: list[str] | None, labels: str | None, limit: int | None = None
) -> tuple["StageOptions", ...]:
    from boxwright_client.contract import UNNAMED_STAGE
    from boxwright_tools.building.chains import StageOptions

    texts = [then] if isinstance(then, str) else then or []
    stages = [replace(StageOptions.parse(text), most_objects=limit) for text in texts]
    if limit and not stages:
        raise typer.BadParameter("it needs --then SOURCE", param_hint="--then-limit")
    if then_for or labels is not None:
        at = next((at for at, stage in enumerate(stages) if stage.name == UNNAMED_STAGE), None)
        if at is None:
            flag = "--then-for" if then_for else "--then-labels"
            raise typer.BadParameter("it needs --then SOURCE, with no name", param_hint=flag)
        targets = ",".join(filter(None, [stages[at].targets, *(then_for or ())]))
        stages[at] = replace(stages[at], targets=targets or None, labels=labels)
    return tuple(stages)


def _value_range(text: str) -> "ValueRange":
    from boxwright_client.errors import InvalidInputError
    from boxwright_client.pixel_values import parse_value_range

    try:
        return parse_value_range(text)
    except InvalidInputError as error:
        raise typer.BadParameter(str(error), param_hint="--value-range") from error


def _positive_numbers(flag: str, text: str) -> tuple[float, ...]:
    """Brackets are let through, since these are copied from the Python that trained the model."""
    try:
        numbers = tuple(map(float, re.findall(r"[^\s,;()\[\]]+", text)))
    except ValueError:
        numbers = ()
    if not numbers or not all(0 < number <= _LARGEST_SIDE for number in numbers):
        message = f"give numbers above 0 and up to {_LARGEST_SIDE}, with commas between them"
        raise typer.BadParameter(message, param_hint=flag)
    return numbers


def _keypoints(text: str) -> tuple[int, int]:
    sides = re.fullmatch(rf"[\s\[]*([1-9][0-9]{{0,5}})\s*{_TIMES}\s*([23])[\s\]]*", text)
    if sides is None:
        message = "give the points, then 3 columns, or 2 if they have no confidence, as in 17x3"
        raise typer.BadParameter(message, param_hint="--keypoints")
    return int(sides[1]), int(sides[2])


def _size(text: str) -> tuple[int, int]:
    sides = re.fullmatch(rf"\s*([0-9]{{1,9}})\s*(?:{_TIMES}\s*([0-9]{{1,9}})\s*)?", text)
    height, width = (int(sides[1]), int(sides[2] or sides[1])) if sides else (0, 0)
    if not (0 < height <= _LARGEST_SIDE and 0 < width <= _LARGEST_SIDE):
        message = f"give height and width, each from 1 to {_LARGEST_SIDE}, as in 384x640"
        raise typer.BadParameter(message, param_hint="--size")
    return height, width


def _three_numbers(name: str, text: str) -> list[float]:
    """One number stands for all three channels."""
    try:
        numbers = [(int if name == "pad" else float)(part) for part in text.replace(",", " ").split()]
    except ValueError:
        numbers = []
    if len(numbers) not in (1, 3):
        raise typer.BadParameter("give one number or three, as in 124,116,104", param_hint=f"--{name}")
    if name == "std" and max(numbers) < 1:
        raise typer.BadParameter("mean and std are on the 0-255 scale: multiply by 255", param_hint="--std")
    return numbers * (3 // len(numbers))


_PARSERS: dict[str, Callable[[str], object]] = {
    **{name: partial(_three_numbers, name) for name in ("pad", "mean", "std")},
    "size": lambda text: _size(text) if text else None,
    "keypoints": _keypoints,
    "anchor_sizes": partial(_positive_numbers, "--anchor-sizes"),
    "anchor_ratios": partial(_positive_numbers, "--anchor-ratios"),
    "value_range": _value_range,
}
