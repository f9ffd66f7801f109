"""What was found in one picture."""

import html
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from boxwright_client import oriented
from boxwright_client.contract import FIELDS, UNNAMED_STAGE
from boxwright_client.errors import BoxwrightError, InvalidInputError
from boxwright_client.masks import Masks
from boxwright_client.pixel_values import ValueRange
from boxwright_client.stage_answers import BestClasses, Caption, Labels, StageAnswers, decimals

if TYPE_CHECKING:
    import supervision

# The arrays that `Detections` may have, with the shape of one object's value.
_OPTIONAL_SHAPES = {each.attribute: each.shape for each in FIELDS.values()} | {"track_ids": ()}
_JSON_KEYS = {each.attribute: each.json_key for each in FIELDS.values() if each.json_key}
_PRINTED_ROWS, _PRINTED_LABELS = 20, 8


class Preview(Protocol):
    def data_url(self, found: "Detections") -> str | None:
        """The picture with these objects drawn on it, or None if it is no longer at hand."""


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """N objects, best first. Indexing by a number, slice, list or boolean array gives `Detections` again."""

    boxes: NDArray[np.float32]  # [N,4]: x1, y1, x2, y2 in pixels of the upright picture
    scores: NDArray[np.float32]
    class_ids: NDArray[np.int32]
    labels: list[str]  # one for each object; `labels == "cat"` gives a boolean array
    image_size: tuple[int, int]  # height, width
    masks: Masks | None = None
    model_version: str = ""
    _: KW_ONLY
    keypoints: NDArray[np.float32] | None = None  # [N,P,3]: x, y, confidence
    oriented_boxes: NDArray[np.float32] | None = None  # [N,5]: centre x, y, width, height, angle in radians
    # The row of the object in which a detecting stage found each one, or -1 if there is no such row.
    parents: NDArray[np.int32] | None = None
    # Classes from this one on are a detecting stage's. None if there are none, or only they were asked for.
    first_part_class: int | None = None
    stages: Mapping[str, StageAnswers] = field(default_factory=dict)  # by name
    track_ids: NDArray[np.int64] | None = None  # from 1, and 0 where there is no track yet
    from_classifier: bool = False  # each row is then a class of the whole picture
    # The answer reached `max_detections` or the model's own limit, so the picture may hold more objects.
    capped: bool = False
    value_range: ValueRange | None = None  # the model's, so that `draw` shows what it saw
    # While tracking: these objects and the weaker ones that tracks follow, which counters count too.
    with_weak: "Detections | None" = None
    preview: Preview | None = None  # for a notebook

    def __post_init__(self) -> None:
        object.__setattr__(self, "labels", Labels(self.labels))
        count = len(self.labels)
        shapes = (self.boxes.shape, self.scores.shape, self.class_ids.shape)
        if shapes != ((count, 4), (count,), (count,)):
            raise InvalidInputError(
                f"{count} labels need as many boxes [N,4], scores [N] and class_ids [N], not {shapes}"
            )
        for name, values in (("masks", self.masks), *self.stages.items()):
            if values is not None and len(values) != count:
                raise InvalidInputError(f"{count} labels need {count} {name}, not {len(values)}")
        for name, array in self._optional_arrays().items():
            wanted = (count, *_OPTIONAL_SHAPES[name])
            if array.ndim != len(wanted) or any(
                side not in (-1, found) for side, found in zip(wanted, array.shape, strict=True)
            ):
                raise InvalidInputError(f"{count} labels need {name} {list(wanted)}, not {list(array.shape)}")

    def part_rows(self) -> frozenset[int]:
        """Of the objects that are parts of others, as plates are of cars, even if those are not here."""
        if self.first_part_class is None:
            return frozenset()
        return frozenset(np.flatnonzero(self.class_ids >= self.first_part_class).tolist())

    @property
    def second_class_ids(self) -> NDArray[np.int32] | None:
        """These three are of the classifier that was given no name."""
        return None if self._second is None else self._second.class_ids

    @property
    def second_scores(self) -> NDArray[np.float32] | None:
        return None if self._second is None else self._second.scores

    @property
    def second_labels(self) -> list[str] | None:
        return None if self._second is None else self._second.labels

    @property
    def _second(self) -> BestClasses | None:
        answers = self.stages.get(UNNAMED_STAGE)
        return answers if isinstance(answers, BestClasses) else None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int | slice | Sequence[int] | NDArray[Any]) -> "Detections":
        if isinstance(index, str | bool):
            raise InvalidInputError(
                f"Detections cannot be indexed by {index!r}: to choose by label, "
                "write found[found.labels == 'cat'] or found.filter(labels={'cat', 'dog'})"
            )
        rows = np.array(np.arange(len(self))[index], ndmin=1)
        if rows.ndim != 1:
            raise InvalidInputError(f"an index of Detections has one axis, not {rows.ndim}")
        numbers, masks = rows.tolist(), self.masks
        arrays = {name: array[rows] for name, array in self._optional_arrays().items()}
        if self.parents is not None:
            places = np.full(len(self) + 1, -1, np.int32)  # the last is for no parent
            places[rows] = np.arange(len(rows))
            arrays["parents"] = places[arrays["parents"]]
        return self._changed(
            boxes=self.boxes.take(rows, 0),
            scores=self.scores[rows],
            class_ids=self.class_ids[rows],
            labels=Labels(map(self.labels.__getitem__, numbers)),
            masks=None if masks is None else Masks((masks.counts[row] for row in numbers), self.image_size),
            stages={name: answers.take(numbers) for name, answers in self.stages.items()},
            with_weak=None,
            **arrays,
        )

    def __repr__(self) -> str:
        counts = Counter(self.labels).most_common()
        named = [f"{count} {_printable(label)}" for label, count in counts[:_PRINTED_LABELS]]
        if rest := sum(count for _, count in counts[_PRINTED_LABELS:]):
            named.append(f"{rest} more")
        what = ", ".join(named) or "nothing"
        if self.from_classifier and self.labels:
            words, score = self.whole_picture_captions()[0]
            what = f"{_printable(words)} {score:.2f}"
        height, width = self.image_size
        return f"<Detections in {width}x{height}: {what}{', capped' if self.capped else ''}>"

    def __str__(self) -> str:
        """The summary, and a table of the best objects."""
        shown = self[:_PRINTED_ROWS]
        columns = [
            [name, *map(str, values)] for name, values in shown._printed_columns().items() if len(shown)
        ]
        widths = [max(map(len, column)) for column in columns]
        rows = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True)]
        more = [f"and {len(self) - len(shown)} more"] if len(self) > len(shown) else []
        return "\n".join([repr(self), *rows, *more])

    def _repr_html_(self) -> str:
        """For notebooks."""
        url = self.preview and self.preview.data_url(self)
        picture = f'<img src="{url}" alt="{html.escape(repr(self))}">' if url else ""
        return f"{picture}<pre>{html.escape(str(self))}</pre>"

    def captions(self, row: int) -> list[Caption]:
        """What the stages say of one object, as words and their scores."""
        return [caption for answers in self.stages.values() for caption in answers.captions(row)]

    def whole_picture_captions(self) -> list[Caption]:
        """Where it is `from_classifier`: a reader's text, or else the classes."""
        own = self.captions(0) if self.labels else []
        return own or list(zip(self.labels, self.scores.tolist(), strict=True))

    def filter(self, *, labels: str | Collection[str] | None = None, min_score: float = 0.0) -> "Detections":
        """The objects that have one of `labels` and score at least `min_score`."""
        keep = self.scores >= np.float32(min_score)
        if labels is not None:
            wanted = {labels} if isinstance(labels, str) else set(labels)
            keep &= np.array([label in wanted for label in self.labels], dtype=bool)
        return self[keep]

    def with_track_ids(self, track_ids: NDArray[np.int64]) -> "Detections":
        if track_ids.shape != self.scores.shape:
            raise InvalidInputError(f"{len(self)} labels need {len(self)} track_ids, not {track_ids.shape}")
        return self._changed(track_ids=track_ids)

    def to_dicts(self) -> list[dict[str, Any]]:
        """`box`, `score`, `class_id`, `label` and whatever else each object has, ready for JSON."""
        columns = decimals(self.boxes), decimals(self.scores), self.class_ids.tolist(), self.labels
        objects = [
            {"box": box, "score": score, "class_id": class_id, "label": label}
            for box, score, class_id, label in zip(*columns, strict=True)
        ]
        further = {
            _JSON_KEYS[name]: decimals(array)
            for name, array in self._optional_arrays().items()
            if name in _JSON_KEYS
        }
        if self.parents is not None:
            further["parent"] = [None if row < 0 else row for row in self.parents.tolist()]
        further |= {name: answers.to_dicts() for name, answers in self.stages.items()}
        if self.track_ids is not None:
            further["track_id"] = self.track_ids.tolist()
        return _with_columns(objects, further | self._mask_column("mask"))

    def to_coco(
        self, image_id: int | str, category_ids: Mapping[int, int] | None = None
    ) -> list[dict[str, Any]]:
        """COCO results. `category_ids` maps class ids to a dataset's; classes that it lacks are left out."""
        corners = self.boxes[:, :2]
        boxes = np.concatenate([corners, self.boxes[:, 2:] - corners], axis=1)
        categories = self.class_ids.tolist()
        if category_ids is not None:
            categories = [category_ids.get(class_id) for class_id in categories]
        results = [
            {"image_id": image_id, "category_id": category, "bbox": box, "score": score}
            for category, box, score in zip(categories, decimals(boxes), decimals(self.scores), strict=True)
        ]
        further = self._mask_column("segmentation")
        if self.keypoints is not None:
            further["keypoints"] = decimals(self.keypoints.reshape(len(self), 3 * self.keypoints.shape[1]))
        if self.oriented_boxes is not None:
            further["oriented_box"] = decimals(self.oriented_boxes)
        return [row for row in _with_columns(results, further) if row["category_id"] is not None]

    def to_supervision(self) -> "supervision.Detections":
        """The same objects for the `supervision` package, which holds every mask at full size."""
        try:
            import supervision
        except ModuleNotFoundError as error:
            raise BoxwrightError("to_supervision needs a package: pip install supervision") from error
        data: dict[str, Any] = {name: array.copy() for name, array in self._optional_arrays().items()}
        data["class_name"] = np.array(self.labels, dtype=str)
        for name, answers in self.stages.items():
            for part, values in answers.columns().items():
                data[f"{name}_{part}"] = np.array(values, dtype=str if isinstance(values, list) else None)
        if self.oriented_boxes is not None:
            data["xyxyxyxy"] = oriented.corners(self.oriented_boxes)  # where its annotators look
        return supervision.Detections(
            xyxy=self.boxes.copy(),
            mask=None if self.masks is None else np.asarray(self.masks),
            confidence=self.scores.copy(),
            class_id=self.class_ids.astype(int),
            tracker_id=data.pop("track_ids", None),
            data=data,
        )

    def _changed(self, **changes: object) -> "Detections":
        """As `dataclasses.replace` would give, whose checks would take a tenth of a tracker's time."""
        changed = object.__new__(Detections)
        object.__setattr__(changed, "__dict__", vars(self) | changes)
        return changed

    def _printed_columns(self) -> dict[str, Sequence[object]]:
        columns: dict[str, Sequence[object]] = {
            "label": list(map(_printable, self.labels)),
            "score": [f"{score:.2f}" for score in self.scores],
        }
        if not self.from_classifier:
            for name, values in zip(("left", "top", "right", "bottom"), self.boxes.T, strict=True):
                columns[name] = [f"{value:.0f}" for value in values]
        for name, answers in self.stages.items():
            said = (answers.captions(row) for row in range(len(self)))
            columns[_printable(name)] = [", ".join(_printable(words) for words, _ in each) for each in said]
        if self.track_ids is not None:
            columns["track"] = self.track_ids.tolist()
        return columns

    def _optional_arrays(self) -> dict[str, Any]:
        return {name: array for name in _OPTIONAL_SHAPES if (array := getattr(self, name)) is not None}

    def _mask_column(self, key: str) -> dict[str, Any]:
        return {} if self.masks is None else {key: list(map(self.masks.to_coco, range(len(self))))}


def _printable(label: str) -> str:
    """A label comes from a model's file, and must not steer a terminal."""
    return label if label.isprintable() else repr(label)


def _with_columns(objects: list[dict[str, Any]], columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    for key, values in columns.items():
        for fields, value in zip(objects, values, strict=True):
            fields[key] = value
    return objects
