import json
from pathlib import Path
from typing import Annotated

import typer

from boxwright_client.contract import Thresholds
from boxwright_tools.console import out
from boxwright_tools.detecting import flags

_DEFAULTS = Thresholds()


def command(
    name: flags.Model,
    images: Annotated[Path, typer.Option(help="The folder that the annotations' file names start from.")],
    annotations: Annotated[Path, typer.Option(help="A COCO instances file.")],
    iou: flags.Iou = _DEFAULTS.iou_threshold,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    url: flags.Url = "localhost:8001",
    timeout: flags.Timeout = 60,
    tls_ca: flags.TlsCa = None,
    tls_cert: flags.TlsCert = None,
    tls_key: flags.TlsKey = None,
) -> None:
    """Measure a served model's COCO AP, for boxes and any masks."""
    from boxwright_tools.detecting.served_scores import describe, score_served
    from boxwright_tools.evaluation import SCORE_THRESHOLD

    thresholds = flags.checked_thresholds(Thresholds(SCORE_THRESHOLD, iou))
    with flags.connect(url, timeout, (tls_ca, tls_cert, tls_key)) as client:
        report = score_served(client, name, images, annotations, thresholds)
    out.print(json.dumps(report) if as_json else describe(report))
