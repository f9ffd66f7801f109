import json
from pathlib import Path
from typing import Annotated

import typer

from boxwright_client.contract import Parameters
from boxwright_tools.cli import client_flags
from boxwright_tools.console import out

_DEFAULTS = Parameters()


def command(
    name: client_flags.Model,
    images: Annotated[Path, typer.Option(help="The folder that the annotations' file names start from.")],
    annotations: Annotated[Path, typer.Option(help="A COCO instances file.")],
    iou: client_flags.Iou = _DEFAULTS.iou_threshold,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    url: client_flags.Url = "localhost:8001",
    timeout: client_flags.Timeout = 60,
    tls_ca: client_flags.TlsCa = None,
    tls_cert: client_flags.TlsCert = None,
    tls_key: client_flags.TlsKey = None,
) -> None:
    """Measure a served model's COCO AP, for boxes and any masks.

    Labels match categories whatever their case, spaces, - and _.
    The usual variants, such as motorbike and sofa, match too.
    A missing, unreadable or resized image stops the run, as does a bad annotation.
    Annotations of no listed image are left out, with a warning.
    """
    from boxwright_tools.evaluation import SCORE_THRESHOLD
    from boxwright_tools.evaluation.served_model import describe, score_served

    thresholds = client_flags.checked_parameters(Parameters(SCORE_THRESHOLD, iou)).thresholds
    with client_flags.connect(url, timeout, (tls_ca, tls_cert, tls_key)) as client:
        report = score_served(client, name, images, annotations, thresholds)
    out.print(json.dumps(report) if as_json else describe(report))
