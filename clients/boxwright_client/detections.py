"""What was found in one picture."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from boxwright_client.errors import BoxwrightError, InvalidInputError
from boxwright_client.masks import Masks

if TYPE_CHECKING:
    import supervision


@dataclass(frozen=True, slots=True, eq=False)
class Detections:
    """N objects, best first. Indexing by a number, slice, list or boolean array gives `Detections` again."""

    boxes: NDArray[np.float32]  # [N,4]: x1, y1, x2, y2 in pixels of the upright picture
    scores: NDArray[np.float32]
    class_ids: NDArray[np.int32]
    labels: list[str]  # one for each object
    image_size: tuple[int, int]  # height, width
    masks: Masks | None = None
    model_version: str = ""

    def __post_init__(self) -> None:
        count = len(self.labels)
        shapes = (self.boxes.shape, self.scores.shape, self.class_ids.shape)
        if shapes != ((count, 4), (count,), (count,)):
            raise InvalidInputError(
                f"{count} labels need as many boxes [N,4], scores [N] and class_ids [N], not {shapes}"
            )
        if self.masks is not None and len(self.masks) != count:
            raise InvalidInputError(f"{count} labels need {count} masks, not {len(self.masks)}")

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int | slice | Sequence[int] | NDArray[Any]) -> "Detections":
        rows = np.atleast_1d(np.arange(len(self))[index])
        masks = self.masks
        return replace(
            self,
            boxes=self.boxes[rows],
            scores=self.scores[rows],
            class_ids=self.class_ids[rows],
            labels=[self.labels[row] for row in rows],
            masks=None if masks is None else Masks((masks.counts[row] for row in rows), self.image_size),
        )

    def filter(self, *, labels: str | Collection[str] | None = None, min_score: float = 0.0) -> "Detections":
        """The objects that have one of `labels` and score at least `min_score`."""
        keep = self.scores >= np.float32(min_score)
        if labels is not None:
            wanted = {labels} if isinstance(labels, str) else set(labels)
            keep &= np.array([label in wanted for label in self.labels], dtype=bool)
        return self[keep]

    def to_dicts(self) -> list[dict[str, Any]]:
        """`box`, `score`, `class_id`, `label` and any `mask` of each object, ready for JSON."""
        columns = _decimals(self.boxes), _decimals(self.scores), self.class_ids.tolist(), self.labels
        objects = [
            {"box": box, "score": score, "class_id": class_id, "label": label}
            for box, score, class_id, label in zip(*columns, strict=True)
        ]
        return self._with_masks(objects, "mask")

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
            for category, box, score in zip(categories, _decimals(boxes), _decimals(self.scores), strict=True)
        ]
        return [row for row in self._with_masks(results, "segmentation") if row["category_id"] is not None]

    def to_supervision(self) -> "supervision.Detections":
        """The same objects for the `supervision` package, which holds every mask at full size."""
        try:
            import supervision
        except ModuleNotFoundError as error:
            raise BoxwrightError("to_supervision needs a package: pip install supervision") from error
        return supervision.Detections(
            xyxy=self.boxes.copy(),
            mask=None if self.masks is None else np.asarray(self.masks),
            confidence=self.scores.copy(),
            class_id=self.class_ids.astype(int),
            data={"class_name": np.array(self.labels, dtype=str)},
        )

    def _with_masks(self, objects: list[dict[str, Any]], key: str) -> list[dict[str, Any]]:
        if self.masks is not None:
            for index, fields in enumerate(objects):
                fields[key] = self.masks.to_coco(index)
        return objects


def _decimals(values: NDArray[np.float32]) -> Any:
    """The shortest decimals that read back as the same FP32 values: 0.9, not 0.8999999761581421."""
    return values.astype(str).astype(np.float64).tolist()
