"""Runs the checks on one reading after another, until one passes or no correction is left."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from boxwright.cpu.select import select
from boxwright.manifest import CANDIDATE_COLUMNS, CANDIDATES
from boxwright_client.contract import SCORED_DETECTIONS, Parameters
from boxwright_client.pixel_values import Pixels
from boxwright_tools.building.families.checks import own_nms, plausibility
from boxwright_tools.building.families.checks.movement import follows_picture
from boxwright_tools.building.families.checks.own_nms import OwnDetections, UncutExport
from boxwright_tools.building.families.checks.photo_runs import (
    GraphRunner,
    PaddedPicture,
    ReadingError,
    Rows,
    canvas_of,
)
from boxwright_tools.building.families.checks.recipe_choice import choose_recipe, family_recipes, flags_of
from boxwright_tools.building.families.export import UNDECODED, Export
from boxwright_tools.building.families.family import Correction, ExportReading
from boxwright_tools.building.families.multi_label import LABELS_A_BOX
from boxwright_tools.building.families.wrapper import with_head
from boxwright_tools.building.graphs import outputs, surgery
from boxwright_tools.building.graphs.shape_trace import GraphRunError

# With larger steps, a threshold of 0.25 can no longer be told from its neighbours.
_COARSEST_SCORE_STEP = 0.05
_Y_FIRST_NAMES = ("y1x1", "yxyx")


class TrialOutcome(NamedTuple):
    reading: ExportReading  # with its corrections and notes
    fault: str | None = None
    crowded: bool = False  # it finds something nearly everywhere
    values_settled: bool = False  # its mean and std were stated, or shown to be right


class PhotoTrial:
    def __init__(self, pictures: Sequence[Pixels]) -> None:
        self._pictures = pictures

    def run_with_best_recipe(self, reading: ExportReading, values_stated: bool) -> TrialOutcome:
        """Checks the reading, and then chooses its recipe. Raises if the user must choose."""
        first = passed = self.run(reading)
        # A wrong recipe can itself make a network fail the check.
        for recipe in [] if values_stated else family_recipes(reading)[1:]:
            passed = self.run(replace(reading, recipe=recipe)) if passed.fault else passed
        if passed.fault:
            return first
        recipe, settled = choose_recipe(passed.reading, self._pictures, values_stated)
        if recipe == reading.recipe:
            return first._replace(values_settled=settled)
        outcome = self.run(replace(reading, recipe=recipe, recipe_origin="the trial pictures"))
        note = f"Its recipe is not {reading.family.name}'s usual one. The trial chose {flags_of(recipe)}."
        noted = replace(outcome.reading, notes=(*outcome.reading.notes, note))
        return outcome._replace(reading=noted, values_settled=settled)

    def run(self, reading: ExportReading) -> TrialOutcome:
        while True:
            try:
                return self._check(reading)
            except ReadingError as error:
                if error.correction is None or error.correction in reading.corrections:
                    supposed = " and ".join(each.value for each in Correction if each in reading.corrections)
                    return TrialOutcome(
                        reading, f"if its boxes {supposed}, {error}" if supposed else str(error)
                    )
                reading = replace(
                    reading,
                    corrections=reading.corrections | {error.correction},
                    notes=(*reading.notes, f"Its boxes {error.correction.value}: at first, {error}."),
                )

    def _check(self, reading: ExportReading) -> TrialOutcome:
        export, classifies = reading.export, reading.export.task.name == "classify"
        dense = not classifies and export.is_dense
        if dense and not export.cut and not reading.family.decodes and outputs.is_undecoded(export.model):
            raise ReadingError(UNDECODED)
        model, head = with_head(reading)
        surgery.keep_outputs(model, [CANDIDATES])
        runner = GraphRunner(model, export.fixed_batch)

        canvases = [canvas_of(picture, reading.recipe) for picture in self._pictures]
        runs = [runner.candidates(canvas) for canvas in canvases]
        if classifies:
            return TrialOutcome(replace(reading, notes=(plausibility.check_class_scores(runs),)))
        _check_quantisation(export, runs)
        rows = plausibility.scored(runs)
        plausibility.check_scores_and_classes(runs, head.class_count)
        plausibility.check_form(rows, dense)
        clearest = canvases[int(np.argmax([np.nan_to_num(run[:, 4]).max() for run in runs]))]
        # Exporters that record class names all put x first, so their plain heads need no test of movement.
        stock = "names" in export.metadata and not export.cut and not reading.corrections
        axes_known = stock or follows_picture(runner, clearest, reading.recipe, dense)
        labels = LABELS_A_BOX if head.multi_label else 1
        compared = [_compare_with_original(reading, canvases, runs, axes_known, labels)] if export.cut else []
        plausibility.check_spread(rows, export.size, dense)
        plausibility.check_fields(rows, head.fields)
        oriented_column = CANDIDATE_COLUMNS if export.task.name == "oriented" else 0
        if not head.nms and not export.states_family:
            plausibility.check_duplicates(runs, oriented_column)

        found = sum(
            len(select(run, Parameters(max_detections=SCORED_DETECTIONS), head.nms, oriented_column))
            for run in runs
        )
        crowded = plausibility.is_crowded(runs)
        notes = (*reading.notes, *compared, _findings(found, len(runs), crowded))
        checked = replace(reading, notes=notes, highest_class=int(rows[:, 5].max(initial=0)))
        return TrialOutcome(checked, None, crowded)


def _compare_with_original(
    reading: ExportReading,
    canvases: list[PaddedPicture],
    runs: list[Rows],
    axes_known: bool,
    labels_a_box: int,
) -> str:
    try:
        answers, threshold = _answers(reading, canvases, runs)
    except GraphRunError as error:
        return f"Not compared with the graph's own detections, because {error}."
    if not answers:
        return "Not compared with the graph's own detections, because it gave none."
    if not all(own_nms.gives_boxes(answer) for _, answer in answers):
        return "Not compared with the graph's own detections, because its NMS gives no boxes."
    agreements = [
        own_nms.compare(rows, answer, reading.export.size, labels_a_box) for rows, answer in answers
    ]
    total, swapped = sum(each.shared for each in agreements), sum(e.shared for e in agreements if e.swapped)
    # If moving the picture did not settle it, assume that the graph gives x first, unless a name says not.
    y_first = any(mark in name.lower() for name in answers[0][1].outputs for mark in _Y_FIRST_NAMES)
    if not axes_known and (2 * swapped > total) != y_first:
        raise ReadingError("x and y are swapped against the graph's own detections", Correction.Y_FIRST)
    return f"It gives the graph's own detections, at {threshold}: {total} compared."


def _answers(
    reading: ExportReading, canvases: list[PaddedPicture], runs: list[Rows]
) -> tuple[list[tuple[Rows, OwnDetections]], str]:
    """Our rows and the export's detections, for pictures that have any; and the threshold in words."""
    # A model may know none of the objects in the pictures. With a lower threshold it can still be compared.
    weak = float(plausibility.scored(runs)[:, 4].max(initial=0)) / 2
    for threshold in (None, weak) if weak else (None,):
        original = UncutExport(reading.export, reading.recipe, threshold)
        pairs = zip(runs, map(original.answer, canvases), strict=True)
        if answers := [(rows, answer) for rows, answer in pairs if answer]:
            return answers, "a lowered score threshold" if threshold else "its thresholds"
    return [], ""


def _check_quantisation(export: Export, runs: list[Rows]) -> None:
    different_scores = len(np.unique(np.concatenate(runs)[:, 4]))
    for name, shape in zip(export.outputs, export.shapes, strict=True):
        # Only scores suffer from large steps. Boxes, prototypes and logits span far more than 0-1.
        holds_scores = len(shape) in (2, 3) and shape[-1] != 4 and "logits" not in name
        step = outputs.quantisation_step(export.model, name)
        # A score may be the product of two quantised values.
        if holds_scores and step > _COARSEST_SCORE_STEP and different_scores <= (2 + 1 / step) ** 2:
            raise ReadingError(
                f"the output {name} is quantised in steps of {step:.3g}, too coarse for scores from 0 to 1, "
                "so objects would be missed. Leave the head's last nodes out of the quantisation, or build "
                "the FP32 export with --precision int8"
            )


def _findings(found: int, pictures: int, crowded: bool) -> str:
    if crowded:
        return (
            f"warning: most candidates score above {plausibility.CONFIDENT}, so the model is untrained, "
            "or its scores are not this family's."
        )
    if found:
        return f"Checked on {pictures} pictures, in which it finds {found} plausible objects."
    return (
        f"It finds nothing in the {pictures} trial pictures, which is right if it knows other objects. "
        "If not, see --mean, --std and --channel-order. --check-images DIR checks it on your own pictures."
    )
