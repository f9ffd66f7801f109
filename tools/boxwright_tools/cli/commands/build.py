import functools
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

import typer

from boxwright_tools.cli import precision_flags, source_flags
from boxwright_tools.cli.common_flags import DEFAULT_REPO, DeviceName
from boxwright_tools.console import out, printable

if TYPE_CHECKING:
    from boxwright_tools.building import BuildOptions

LayoutName = Literal["ensemble", "fused"]
TargetName = Literal["server", "jetson"]


class BuildRequest(NamedTuple):
    source: str
    name: str | None
    repo: Path
    native: bool
    options: "BuildOptions"


def _serving(text: str, **settings: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Serving", **settings)


def _limit(text: str) -> Any:
    return typer.Option(help=text, min=1, rich_help_panel="Limits")


def read_request(
    source: source_flags.Source,
    name: Annotated[
        str | None, typer.Option(help="What clients call it. Default: the source's name.")
    ] = None,
    repo: Annotated[Path, typer.Option(help="The model repository.", file_okay=False)] = DEFAULT_REPO,
    family: source_flags.Family = None,
    size: source_flags.Size = None,
    labels: source_flags.Labels = None,
    keypoints: source_flags.Keypoints = None,
    oriented: source_flags.Oriented = False,
    skip_checks: source_flags.SkipChecks = False,
    tensors: Annotated[
        bool, typer.Option("--tensors", help="Serve it unchanged: tensors in and out.")
    ] = False,
    native: Annotated[
        bool, typer.Option("--native", help="Write an engine as Triton's tensorrt_plan.")
    ] = False,
    layout: Annotated[LayoutName | None, _serving("Default: ensemble, or fused on Jetson.")] = None,
    device: Annotated[DeviceName, _serving("auto takes this machine's GPU if it can.")] = DeviceName.auto,
    target: Annotated[TargetName, _serving("jetson means the GPU, and fused.")] = "server",
    max_batch: Annotated[
        int | None, _serving("The most images in a request. If given, also a lane's batch.", min=1, max=1024)
    ] = None,
    instances: Annotated[
        list[str] | None, _serving("Triton's instances; repeatable.", metavar="N|STAGE=N")
    ] = None,
    queue_delay_us: Annotated[int | None, _serving("How long to wait for a fuller batch.", min=0)] = None,
    max_queue: Annotated[
        int | None, _serving("Refuse requests past this many waiting. Default: 16,384.", min=0)
    ] = None,
    max_image_bytes: Annotated[int | None, _limit("Refuse larger image files.")] = None,
    max_image_pixels: Annotated[int | None, _limit("Refuse pictures with more pixels.")] = None,
    max_queue_bytes: Annotated[
        int | None, _limit("Refuse requests once those that wait hold this many bytes.")
    ] = None,
    max_streams: Annotated[int | None, _limit("Refuse more video streams on a device.")] = None,
    decode_budget_bytes: Annotated[int | None, _limit("Decoded pictures that a lane holds.")] = None,
    max_batch_seconds: Annotated[int | None, _limit("A batch that takes longer counts as hung.")] = None,
    resize: source_flags.Resize = None,
    short_side: source_flags.ShortSide = None,
    margin: source_flags.Margin = None,
    rounding: source_flags.Rounding = None,
    interpolation: source_flags.Interpolation = None,
    placement: source_flags.Placement = None,
    pad: source_flags.Pad = None,
    channel_order: source_flags.ChannelOrder = None,
    mean: source_flags.Mean = None,
    std: source_flags.Std = None,
    value_range: source_flags.ValueRangeFlag = None,
    mask_rule: source_flags.MaskRule = None,
    then: source_flags.Then = None,
    then_for: source_flags.ThenFor = None,
    then_labels: source_flags.ThenLabels = None,
    then_limit: source_flags.ThenLimit = None,
    alphabet: source_flags.Alphabet = None,
    blank: source_flags.Blank = None,
    ctc: source_flags.Ctc = None,
    precision: precision_flags.PrecisionFlag = None,
    calibration: precision_flags.Calibration = None,
    calibration_method: precision_flags.CalibrationMethod = precision_flags.DEFAULT_METHOD,
    check_images: precision_flags.CheckImages = None,
    annotations: precision_flags.Annotations = None,
    max_loss: precision_flags.MaxLoss = None,
    keep_fp32: precision_flags.KeepFp32 = None,
    keep_fp16: precision_flags.KeepFp16 = None,
    workspace_mib: precision_flags.WorkspaceMib = None,
    usual_batch: precision_flags.UsualBatch = None,
    shapes: precision_flags.Shapes = None,
    sparse_weights: precision_flags.SparseWeights = False,
    plugins: precision_flags.Plugins = None,
    dla_core: precision_flags.DlaCore = None,
    lanes: Annotated[
        int | None,
        _serving("Batches that the runner works on at once; 0 lets it choose.", min=0, max=16),
    ] = None,
    multi_label: source_flags.MultiLabel = None,
    anchor_sizes: source_flags.AnchorSizes = None,
    anchor_ratios: source_flags.AnchorRatios = None,
    engine_iou: source_flags.EngineIou = None,
    engine_score: source_flags.EngineScore = None,
    prompt_template: source_flags.PromptTemplate = None,
    max_prompts: source_flags.MaxPrompts = None,
) -> BuildRequest:
    """Turn a detector's or classifier's export into a model in a Triton repository."""
    from boxwright_tools import building
    from boxwright_tools.building.precision import PrecisionOptions

    options = building.BuildOptions(
        source=source_flags.source_options(
            family=family,
            size=size,
            labels=labels,
            tensors=tensors,
            mask_rule=mask_rule,
            alphabet=alphabet,
            blank=blank,
            ctc=ctc,
            skip_checks=skip_checks,
            keypoints=keypoints,
            oriented=oriented,
            multi_label=multi_label,
            resize=resize,
            short_side=short_side,
            margin=margin,
            rounding=rounding,
            interpolation=interpolation,
            placement=placement,
            pad=pad,
            channel_order=channel_order,
            mean=mean,
            std=std,
            value_range=value_range,
            anchor_sizes=anchor_sizes,
            anchor_ratios=anchor_ratios,
            engine_iou=engine_iou,
            engine_score=engine_score,
            prompt_template=prompt_template,
            max_prompts=max_prompts,
        ),
        stages=source_flags.stage_options(then, then_for, then_labels, then_limit),
        layout=layout,
        device=device.value,
        target=target,
        max_batch=max_batch,
        instances=dict(map(_instance_count, instances or ())),
        queue=_given(queue_delay_us=queue_delay_us, max_queue=max_queue, lanes=lanes),
        limits=_given(
            max_image_bytes=max_image_bytes,
            max_image_pixels=max_image_pixels,
            max_queue_bytes=max_queue_bytes,
            max_streams=max_streams,
            decode_budget_bytes=decode_budget_bytes,
            max_batch_seconds=max_batch_seconds,
        ),
        precision=PrecisionOptions(
            precision=precision.value if precision else None,
            calibration=calibration,
            method=calibration_method,
            check_images=check_images,
            annotations=annotations,
            max_loss=max_loss,
            keep_fp32=tuple(keep_fp32 or ()),
            keep_fp16=tuple(keep_fp16 or ()),
        ),
        builder=precision_flags.builder_options(
            workspace_mib=workspace_mib,
            usual_batch=usual_batch,
            shapes=shapes,
            sparse_weights=sparse_weights,
            plugins=plugins,
            dla_core=dla_core,
        ),
    )
    return BuildRequest(source, name, repo, native, options)


@functools.wraps(read_request)  # from which Typer takes the flags and the help
def command(**flags: Any) -> None:
    from boxwright_tools import building
    from boxwright_tools.building import inspection
    from boxwright_tools.building.tensors import publish_native
    from boxwright_tools.repository.claims import is_claimed

    source, name, repo, native, options = read_request(**flags)
    name = building.default_name(source) if name is None else name
    if native:
        if not options.suits_native:
            raise typer.BadParameter("it takes only --name, --repo and --max-batch", param_hint="--native")
        version = publish_native(Path(source), repo, name, options.max_batch)
        next_command = ["tritonserver", f"--model-repository={repo}"]
    else:
        version, manifest = building.build_model(source, name, repo, options)
        lines = [*inspection.describe_model(manifest), inspection.describe_serving(manifest)]
        out.print("\n".join(map(printable, lines)))
        next_command = ["boxwright", "serve", *([] if repo == DEFAULT_REPO else ["--repo", str(repo)])]
    is_followed = not native and is_claimed(repo)
    next_line = printable(shlex.join(next_command))
    sequel = "The running server is loading it." if is_followed else f"Next:\n{next_line}"
    out.print(f"Built {name}, version {version}, in {printable(str(repo))}. {sequel}")


def _given(**values: int | None) -> dict[str, int]:
    return {name: value for name, value in values.items() if value is not None}


def _instance_count(text: str) -> tuple[str, int]:
    parts = re.fullmatch(r"(?:(\w+)=)?([1-9][0-9]?)", text.strip())
    if parts is None:
        raise typer.BadParameter("give a count from 1 to 99, as in 2 or engine=2", param_hint="--instances")
    return parts[1] or "", int(parts[2])
