import gc
import math
import os
from pathlib import Path
from typing import Annotated

import typer

from boxwright_client.contract import Parameters
from boxwright_tools.cli import client_flags
from boxwright_tools.cli.common_flags import file_or_stdout
from boxwright_tools.cli.model_argument import Model, resolved_model

_DATASET, _VIDEO = "Dataset", "Video"


@client_flags.with_connection_flags
@client_flags.with_parameter_flags()
def command(
    model: Model,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="INPUT...",
            help="Pictures, folders, globs, videos, a webcam's number, or rtsp, rtmp and http addresses.",
            show_default=False,
        ),
    ] = None,
    *,
    parameters: Parameters,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a line of JSON for each picture or frame.")
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            parser=file_or_stdout,
            metavar="PATH",
            help="An annotated picture or video, a folder of them, .jsonl, or .json for COCO results. "
            "- is JSON lines on stdout.",
        ),
    ] = None,
    font: Annotated[Path | None, typer.Option(help="A font file that has the labels' script.")] = None,
    annotations: Annotated[
        Path | None, typer.Option(help="A COCO file whose image and category ids the COCO results use.")
    ] = None,
    blur: Annotated[
        list[str] | None,
        typer.Option(
            metavar="LABEL,...", help="Hide these objects in what -o writes, in place of drawing on it."
        ),
    ] = None,
    save: Annotated[
        list[str] | None,
        typer.Option(
            metavar="yolo,coco,crops",
            help="Write the pictures and their labels to the folder of -o, as a dataset in these forms.",
            rich_help_panel=_DATASET,
        ),
    ] = None,
    resume: Annotated[
        bool,
        typer.Option("--resume", help="Carry on with a dataset that --save began.", rich_help_panel=_DATASET),
    ] = False,
    track: Annotated[
        bool, typer.Option("--track", help="Give each object an id that lasts.", rich_help_panel=_VIDEO)
    ] = False,
    line: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=X1,Y1,X2,Y2",
            help="Count what crosses this line. If it points down, left to right is forward.",
            rich_help_panel=_VIDEO,
        ),
    ] = None,
    zone: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=X1,Y1,X2,Y2,X3,Y3,...",
            help="Count what enters this polygon, and time its stay.",
            rich_help_panel=_VIDEO,
        ),
    ] = None,
    sources: Annotated[
        Path | None,
        typer.Option(
            help="A YAML file of cameras, each with its own settings. Saved changes take effect.",
            rich_help_panel=_VIDEO,
        ),
    ] = None,
    summary: Annotated[
        Path | None,
        typer.Option(
            parser=file_or_stdout,
            metavar="FILE",
            help="A JSON file of counts. - is stdout.",
            rich_help_panel=_VIDEO,
        ),
    ] = None,
    events: Annotated[
        Path | None,
        typer.Option(
            parser=file_or_stdout,
            metavar="FILE",
            help="A file with a line of JSON for each crossing, entry, exit and alert. - is stdout.",
            rich_help_panel=_VIDEO,
        ),
    ] = None,
    max_fps: Annotated[
        float | None,
        typer.Option(
            help="Look at no more frames than this in each second of video.", rich_help_panel=_VIDEO
        ),
    ] = None,
    processes: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="The most processes for sources, or for drawing and saving. By default, up to one a core.",
            rich_help_panel=_VIDEO,
        ),
    ] = None,
    shared_memory: Annotated[
        bool,
        typer.Option("--shared-memory", help="Hand video frames to a server on this host through /dev/shm."),
    ] = False,
    connection: client_flags.Connection,
) -> None:
    """Find objects in pictures, videos or live sources, and track and count them.

    Folders are searched to any depth, through links, in sorted order.
    In a glob, ** crosses folders.
    Annotated video has no sound: it is H.264, VP9 in .webm, or Motion JPEG in .avi.
    An output never replaces an input, and only a whole result replaces an earlier one.
    A run that stops early leaves NAME.partial.SUFFIX. A live run appends, and numbers its recordings.
    Without --annotations, COCO results use file names and class ids as ids.
    """
    # A bad file gets our one line, rather than pages from the decoders.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    # Each of NumPy's and OpenCV's threads, in every worker, would otherwise spin for a while as it starts.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    gc.disable()  # imports make no garbage, and looking for it is a tenth of the time that they take
    from boxwright_client.counting import Line, Zone
    from boxwright_tools.detecting.run import RunOutputs, run
    from boxwright_tools.detecting.video.roster import VideoOptions, parse_shapes

    gc.freeze()
    gc.enable()
    if not inputs and not sources:
        raise typer.BadParameter("name at least one input, or pass --sources", param_hint="INPUT...")
    if max_fps is not None and not 0 < max_fps < math.inf:
        raise typer.BadParameter("it must be a number above 0", param_hint="--max-fps")
    with client_flags.as_bad_parameter():
        lines, zones = parse_shapes(line or (), Line, "--line"), parse_shapes(zone or (), Zone, "--zone")
        video = VideoOptions(track, lines, zones, sources, summary, events, max_fps, processes)
        outputs = RunOutputs(
            as_json, output, font, annotations, save or (), resume, ",".join(blur) if blur else None
        )
        with resolved_model(model, connection, shared_memory) as served:
            if not run(served.connect, served.name, inputs or (), parameters, outputs, video):
                raise typer.Exit(1)
