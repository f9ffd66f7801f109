import json
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from boxwright_client.contract import Parameters
from boxwright_tools.cli import client_flags
from boxwright_tools.cli.common_flags import local_path
from boxwright_tools.cli.model_argument import resolved_model
from boxwright_tools.console import out

_DATASET = "Dataset"


@client_flags.with_connection_flags
@client_flags.with_parameter_flags(
    score_threshold={"show_default": "0.001; 0 for a classifier"},
    max_detections={
        "help": "How many detections to ask for in an image, and to count in AP.",
        "show_default": "100; 300 oriented boxes; 1,000 with --tile; more if an image has more objects",
    },
)
def command(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL...",
            help="A served model's name, or a model's file. Several are scored side by side.",
            show_default=False,
        ),
    ],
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
    connection: client_flags.Connection,
) -> None:
    """Measure a model's accuracy, overall and by class, and find its best thresholds.

    A detector gets the AP of its boxes, and of any masks, keypoints or oriented boxes.
    A classifier gets top-1 and top-5.
    Labels match the dataset's names whatever their case, spaces, - and _.
    The usual variants, such as motorbike and sofa, match too.
    A missing, unreadable or resized image stops the run, as does a bad annotation.
    Annotations of no listed image are left out, with a warning.
    """
    from boxwright_tools.evaluation.report_text import describe, side_by_side
    from boxwright_tools.evaluation.served_model import DatasetFiles, check_comparable, judge

    if (data is None) == (images is None) or (data and annotations):
        raise typer.BadParameter("give either --data, or --images and (for a detector) --annotations")
    if split is not None and data is None:
        raise typer.BadParameter("--split chooses a part of --data")
    if len(set(models)) < len(models):
        raise typer.BadParameter("a model is named twice", param_hint="MODEL...")
    folders = {}
    if plots is not None:
        from boxwright_tools.evaluation.plots.plot_files import plot_folders, prepare_plots, write_plots

        folders = plot_folders(plots, models)
        for folder in folders.values():
            prepare_plots(folder, font)
    files, outcomes = DatasetFiles(images, annotations, data, split), {}
    with ExitStack() as stack:
        # All are opened first, so that a slip in the last does not show only after the others' runs.
        served = [stack.enter_context(resolved_model(each, connection)) for each in models]
        clients = [stack.enter_context(each.connect()) for each in served]
        check_comparable([client.describe(each.name) for client, each in zip(clients, served, strict=True)])
        for model, client, each in zip(models, clients, served, strict=True):
            outcomes[model] = judge(client, each.name, files, parameters, max_per_class)
    reports = {model: outcome.report() for model, outcome in outcomes.items()}
    if len(models) == 1:
        out.print(json.dumps(reports[models[0]]) if as_json else describe(reports[models[0]]))
    else:
        out.print(json.dumps({"models": list(reports.values())}) if as_json else side_by_side(reports))
    for model, folder in folders.items():
        write_plots(outcomes[model], folder, font)
