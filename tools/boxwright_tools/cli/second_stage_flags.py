"""The flags of a second stage, for `build` and `inspect`. Light enough to import for `--help`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from boxwright_tools.building.second_stage import SecondStageOptions


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Second stage")


Then = Annotated[
    str | None, _option("CLASSIFIER", "Classify each box with this source, or with a built REPO/NAME.")
]
ThenFor = Annotated[
    list[str] | None, _option("LABEL,...", "Only the boxes with these labels; repeatable. Default: all.")
]
ThenLabels = Annotated[str | None, _option("FILE", "The classifier's class names.")]


def second_stage_options(
    then: str | None, then_for: list[str] | None, labels: str | None
) -> "SecondStageOptions | None":
    from boxwright_tools.building.second_stage import SecondStageOptions

    if then is None:
        if then_for or labels is not None:
            flag = "--then-for" if then_for else "--then-labels"
            raise typer.BadParameter("it needs --then CLASSIFIER", param_hint=flag)
        return None
    return SecondStageOptions(then, ",".join(then_for) if then_for else None, labels)
