import os
from pathlib import Path
from typing import Annotated

import typer

from boxwright_client.contract import Parameters
from boxwright_tools.cli import client_flags

_DEFAULTS = Parameters()


def command(
    name: client_flags.Model,
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT...",
            help="Pictures, folders, globs, videos, a camera's number or an rtsp:// address.",
            show_default=False,
        ),
    ],
    score: Annotated[
        float, typer.Option(min=0, max=1, help="Keep what scores above this.")
    ] = _DEFAULTS.score_threshold,
    iou: client_flags.Iou = _DEFAULTS.iou_threshold,
    max_detections: client_flags.MaxDetections = _DEFAULTS.max_detections,
    classes: client_flags.Classes = None,
    tile: client_flags.Tile = 0,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a line of JSON for each picture or frame.")
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="An annotated picture or video, a folder of them, .jsonl, or .json for COCO results.",
        ),
    ] = None,
    font: Annotated[Path | None, typer.Option(help="A font file that has the labels' script.")] = None,
    annotations: Annotated[
        Path | None, typer.Option(help="A COCO file whose image and category ids the COCO results use.")
    ] = None,
    shared_memory: Annotated[
        bool,
        typer.Option("--shared-memory", help="Hand video frames to a server on this host through /dev/shm."),
    ] = False,
    url: client_flags.Url = "localhost:8001",
    timeout: client_flags.Timeout = 60,
    tls_ca: client_flags.TlsCa = None,
    tls_cert: client_flags.TlsCert = None,
    tls_key: client_flags.TlsKey = None,
) -> None:
    """Find objects in pictures, videos or a live source.

    Folders are searched to any depth, through links, in sorted order.
    In a glob, ** crosses folders.
    Annotated video has no sound: it is MPEG-4 Part 2, or Motion JPEG in .avi.
    An output never replaces an input.
    Without --annotations, COCO results use file names and class ids as ids.
    """
    # A bad file gets our one line, rather than pages from the decoders.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    from boxwright_tools.detecting.run import Output, run

    parameters = client_flags.checked_parameters(Parameters(score, iou, max_detections, classes, tile))
    with (
        client_flags.connect(url, timeout, (tls_ca, tls_cert, tls_key), shared_memory) as client,
        client_flags.as_bad_parameter(),
    ):
        if not run(client, name, inputs, parameters, Output(as_json, output, font, annotations)):
            raise typer.Exit(1)
