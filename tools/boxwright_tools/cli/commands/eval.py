import json
from pathlib import Path
from typing import Annotated

import typer

from boxwright_client.contract import Parameters
from boxwright_tools.cli import client_flags
from boxwright_tools.cli.common_flags import local_path
from boxwright_tools.cli.model_argument import Model, resolved_model
from boxwright_tools.console import out

_DATASET = "Dataset"


@client_flags.with_parameter_flags(
    score_threshold={"show_default": "0.001; 0 for a classifier"},
    max_detections={
        "help": "How many detections to ask for in an image, and to count in AP.",
        "show_default": "100; 300 oriented boxes; 1,000 with --tile",
    },
)
def command(
    model: Model,
    data: Annotated[
        Path | None,
        typer.Option(
            help="A YOLO dataset's data.yaml or, for a classifier, a folder of splits.",
            rich_help_panel=_DATASET,
        ),
    ] = None,
    split: Annotated[
        str | None,
        typer.Option(help="The part of --data to use.", show_default="val", rich_help_panel=_DATASET),
    ] = None,
    images: Annotated[
        Path | None,
        typer.Option(
            help="The folder that the annotations' file names start from or, for a classifier, "
            "that holds a folder for each class.",
            rich_help_panel=_DATASET,
        ),
    ] = None,
    annotations: Annotated[
        Path | None, typer.Option(help="A COCO instances or keypoints file.", rich_help_panel=_DATASET)
    ] = None,
    *,
    parameters: Parameters,
    max_per_class: Annotated[
        int | None,
        typer.Option(min=1, help="Count only this many detections of a class in an image. COCO counts 100."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    plots: Annotated[
        Path | None,
        typer.Option(
            parser=local_path,
            metavar="DIR",
            help="Write precision-recall curves, a confusion matrix and the worst pictures here.",
        ),
    ] = None,
    font: Annotated[
        Path | None, typer.Option(help="A font file for labels that no installed font has.")
    ] = None,
    url: client_flags.Url = "localhost:8001",
    timeout: client_flags.Timeout = 60,
    tls_ca: client_flags.TlsCa = None,
    tls_cert: client_flags.TlsCert = None,
    tls_key: client_flags.TlsKey = None,
) -> None:
    """Measure a model's accuracy, overall and by class, and find its best thresholds.

    A detector gets the AP of its boxes, and of any masks, keypoints or oriented boxes.
    A classifier gets top-1 and top-5.
    Labels match the dataset's names whatever their case, spaces, - and _.
    The usual variants, such as motorbike and sofa, match too.
    A missing, unreadable or resized image stops the run, as does a bad annotation.
    Annotations of no listed image are left out, with a warning.
    """
    from boxwright_tools.evaluation.report_text import describe
    from boxwright_tools.evaluation.served_model import DatasetFiles, judge

    if (data is None) == (images is None) or (data and annotations):
        raise typer.BadParameter("give either --data, or --images and (for a detector) --annotations")
    if split is not None and data is None:
        raise typer.BadParameter("--split chooses a part of --data")
    if plots is not None:
        from boxwright_tools.evaluation.plots.plot_files import prepare_plots, write_plots

        prepare_plots(plots, font)
    with (
        resolved_model(model, url, timeout, (tls_ca, tls_cert, tls_key)) as served,
        served.connect() as client,
    ):
        outcome = judge(
            client, served.name, DatasetFiles(images, annotations, data, split), parameters, max_per_class
        )
    report = outcome.report()
    out.print(json.dumps(report) if as_json else describe(report))
    if plots is not None:
        write_plots(outcome, plots, font)
