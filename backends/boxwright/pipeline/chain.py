"""Runs a model's stages on what its first detector found. The objects of all pictures share their batches.

The work is a generator that yields wherever it would wait for the device. So one thread can take many
batches from stage to stage, resuming each when its device is idle.
"""

from collections.abc import Callable, Generator, Sequence
from itertools import compress
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from boxwright.answers import fields_end, kept_columns, read_answers, value_columns, width_of
from boxwright.geometry import is_too_long, unmoved
from boxwright.manifest import ChainStage
from boxwright.pipeline.chain_objects import ChainObjects, Children
from boxwright.pipeline.source_pixels import Selected, in_picture
from boxwright.pipeline.tiling import mask_in_picture
from boxwright.selection import for_classes
from boxwright.workspace import DecodedPicture, Workspace
from boxwright_client.contract import MOST_DETECTIONS, Parameters

_Result = TypeVar("_Result")
Passes = Generator[None, None, _Result]

# The values of a stage that are held on the host at once.
_ANSWER_BYTES = 8 << 20


def completed(passes: Passes[_Result]) -> _Result:
    while True:
        try:
            next(passes)
        except StopIteration as end:
            result: _Result = end.value
            return result


class Chain:
    def __init__(self, workspace: Workspace, note_pass: Callable[[], None]) -> None:
        """`note_pass` is called before each pass, so that a long chain is not taken for hung."""
        self._workspace, self._model, self._note_pass = workspace, workspace.model, note_pass
        self._fields, self._columns = self._model.served_fields, kept_columns(self._model)
        self._parent_column = fields_end(self._model) if self._model.serves_parents else None
        self._serves_masks = self._model.serves_masks
        self._answers = [stage.answers for stage in self._model.stages]
        self._value_columns = [value_columns(stage.model) for stage in self._model.stages]
        self._first_answer_column = self._columns - sum(map(width_of, self._answers))
        classes = np.arange(len(self._model.served_labels))
        self._is_target = [np.isin(classes, stage.class_ids) for stage in self._model.stages]

    def for_first_detector(self, parameters: Parameters) -> Parameters:
        own = for_classes(parameters, 0, len(parameters.prompts or self._model.labels))
        if not parameters.hidden_classes:
            return own
        # Objects that the answer leaves out do not count towards its limit.
        return own._replace(max_detections=max(own.max_detections, MOST_DETECTIONS))

    def run(
        self,
        pictures: Sequence[DecodedPicture],
        first: Sequence[Selected],
        parameters: Sequence[Parameters],
        want_masks: Sequence[bool],
    ) -> Passes[list[Selected]]:
        """`first` has the first detector's results. Those that it gives are in source pixels."""
        wanted = want_masks if self._serves_masks else [False] * len(first)
        objects = ChainObjects(pictures, self._fields, self._columns, self._parent_column)
        objects.add_first(first, self._model.fields)
        first_classes = [len(each.prompts or self._model.labels) for each in parameters]
        column = self._first_answer_column
        for number, (stage, answers) in enumerate(zip(self._model.stages, self._answers, strict=True)):
            is_target = self._targets(number, objects, parameters)
            with self._workspace.in_stage(number) as slots:
                if answers:
                    yield from self._answer(number, objects, objects.choose(is_target, stage), column)
                    column += width_of(answers)
                    continue
                count = len(stage.model.labels)
                asked = [for_classes(*pair, count) for pair in zip(parameters, first_classes, strict=True)]
                if not all(is_asked := [each.score_threshold < 1 for each in asked]):
                    is_target &= np.array(is_asked)[objects.owners]
                parents = objects.without_twins(objects.choose(is_target, stage))
                if len(parents):
                    children = yield from self._detect(stage, objects, parents, slots, asked, wanted)
                    objects.add_children(children, stage, first_classes)
                first_classes = [first + count for first in first_classes]
        return [
            Selected(kept, unmoved(*picture.shape[:2]), masks, cut_short)
            for picture, (kept, masks, cut_short) in zip(
                pictures, objects.by_picture(parameters, wanted), strict=True
            )
        ]

    def _targets(
        self, number: int, objects: ChainObjects, parameters: Sequence[Parameters]
    ) -> NDArray[np.bool_]:
        """Which rows are of a class that a stage looks at."""
        by_class, classes = self._is_target[number], objects.rows[:, 5].astype(np.intp)
        if not self._model.prompting:
            return by_class.take(classes, mode="clip")
        # Each picture's classes are its own prompts, and then the stages' labels.
        wanted, later = self._model.stages[number].prompts, by_class[len(self._model.labels) :].tolist()
        tables = [
            [wanted is None or prompt in wanted for prompt in each.prompts] + later for each in parameters
        ]
        pairs = zip(objects.owners.tolist(), classes.tolist(), strict=True)
        return np.array([any(tables[owner][class_id : class_id + 1]) for owner, class_id in pairs], bool)

    def _answer(
        self, number: int, objects: ChainObjects, rows: NDArray[np.intp], column: int
    ) -> Passes[None]:
        stage, columns = self._model.stages[number], self._value_columns[number]
        at_once = max(1, _ANSWER_BYTES // (4 * stage.model.outputs[0].shape[0] * len(columns)))
        at_once = min(at_once, 4 * stage.batch_for(self._workspace.slots))
        for start in range(0, len(rows), at_once):
            some = rows[start : start + at_once]
            self._note_pass()
            regions, recipe = objects.regions(some, stage), stage.model.recipe
            collect = self._workspace.queue_answers(regions, columns)
            if recipe.resize == "fit_height":
                lines = (region.turn or region.area for region in regions)
                are_long = [is_too_long(recipe, line.height, line.width) for line in lines]
                objects.cut_short[objects.owners[some][are_long]] = True
            yield
            values = read_answers(self._answers[number], collect())
            if not np.isfinite(values).all():
                is_void = ~np.isfinite(values).all(axis=1)
                self._workspace.usage.count("non_finite_images", len(set(objects.owners[some[is_void]])))
                values[is_void] = 0
            objects.rows[some, column : column + values.shape[1]] = values

    def _detect(
        self,
        stage: ChainStage,
        objects: ChainObjects,
        parents: NDArray[np.intp],
        slots: int,
        parameters: Sequence[Parameters],
        want_masks: Sequence[bool],
    ) -> Passes[Children]:
        workspace, found = self._workspace, []
        counts: list[int] = []
        all_masks: list[bytes | None] = []
        # One more than the limit shows that the limit was passed.
        most = min(stage.most_objects + 1, MOST_DETECTIONS)
        parameters = [each._replace(max_detections=most) for each in parameters]
        for start in range(0, len(parents), slots):
            some = parents[start : start + slots]
            regions, owners = objects.regions(some, stage), objects.owners[some].tolist()
            asked, wanted = [parameters[each] for each in owners], [want_masks[each] for each in owners]
            self._note_pass()
            placements = workspace.resample(regions)
            workspace.infer(placements, asked)
            workspace.select(asked)
            masks_of = (
                workspace.queue_masks(placements, wanted) if stage.model.masks and any(wanted) else None
            )
            yield
            kept = workspace.kept()
            for owner in compress(owners, workspace.cut_short(asked, kept)):
                objects.cut_short[owner] = True
            corners = [(region.left, region.top) for region in regions]
            found.append(in_picture(kept, stage.model.fields, placements, corners))
            counts += map(len, kept)
            if masks_of:
                masks = masks_of([rows[: len(rows) * want] for rows, want in zip(kept, wanted, strict=True)])
                for region, rows, own in zip(regions, kept, masks, strict=True):
                    moved = [mask_in_picture(each, region.area, *region.picture.shape[:2]) for each in own]
                    all_masks += moved or [None] * len(rows)
            else:
                all_masks += [None] * len(found[-1])
        return Children(np.concatenate(found), parents.repeat(counts), all_masks)
