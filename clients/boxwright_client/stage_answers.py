"""What the stages of a chain say about each object. `found.stages[NAME]` is one of these."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import orjson
from numpy.typing import NDArray

from boxwright_client.contract import AnswerKind
from boxwright_client.errors import ServerError

# A multi-label classifier's labels hold above this score.
LABEL_THRESHOLD = 0.5

Caption = tuple[str, float]  # words, and their score
_Answers = TypeVar("_Answers", bound="StageAnswers")


class StageDescription(NamedTuple):
    name: str
    kind: AnswerKind | Literal["detector"]
    labels: tuple[str, ...] = ()


class Labels(list[str]):
    """A list that is compared with one string label by label, as an array would be."""

    __slots__ = ()

    def __eq__(self, other: object) -> Any:
        if isinstance(other, str):
            return np.array([label == other for label in self], dtype=bool)
        return super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other) if isinstance(other, str) else super().__ne__(other)


@dataclass(frozen=True, eq=False)
class StageAnswers(ABC):
    """Its arrays and lists have a value for each object."""

    def columns(self) -> dict[str, Any]:
        own = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: values for name, values in own.items() if isinstance(values, np.ndarray | list)}

    def __len__(self) -> int:
        return len(next(iter(self.columns().values())))

    def take(self: _Answers, rows: Sequence[int]) -> _Answers:
        """Those of these objects."""
        taken: dict[str, Any] = {
            name: Labels([values[row] for row in rows]) if isinstance(values, list) else values[list(rows)]
            for name, values in self.columns().items()
        }
        return replace(self, **taken)

    @abstractmethod
    def to_dicts(self) -> list[Any]:
        """Each object's answer, ready for JSON. It is None for an object that the stage skipped."""

    @abstractmethod
    def captions(self, row: int) -> list[Caption]:
        """What to show of one object's answer."""


@dataclass(frozen=True, eq=False)
class BestClasses(StageAnswers):
    """A classifier's. A skipped object has -1, 0 and ""."""

    class_ids: NDArray[np.int32]
    scores: NDArray[np.float32]
    labels: list[str]

    def to_dicts(self) -> list[Any]:
        columns = self.class_ids.tolist(), self.labels, decimals(self.scores)
        return [
            None if class_id < 0 else {"class_id": class_id, "label": label, "score": score}
            for class_id, label, score in zip(*columns, strict=True)
        ]

    def captions(self, row: int) -> list[Caption]:
        return [(self.labels[row], float(self.scores[row]))] if self.labels[row] else []


@dataclass(frozen=True, eq=False)
class LabelScores(StageAnswers):
    """A multi-label classifier's. A skipped object has zeros."""

    scores: NDArray[np.float32]  # [N,C]
    names: tuple[str, ...] = field(repr=False)  # of the C labels

    @property
    def labels(self) -> list[list[str]]:
        """Each object's labels that score over 0.5, best first."""
        return [[label for label, _ in self.captions(row)] for row in range(len(self))]

    def to_dicts(self) -> list[Any]:
        def held(scores: NDArray[np.float32]) -> list[dict[str, Any]]:
            pairs = zip(ids := _held(scores), decimals(scores[ids]), strict=True)
            return [{"class_id": each, "label": self.names[each], "score": score} for each, score in pairs]

        return [held(scores) if scores.any() else None for scores in self.scores]

    def captions(self, row: int) -> list[Caption]:
        return [(self.names[each], float(self.scores[row, each])) for each in _held(self.scores[row])]


@dataclass(frozen=True, eq=False)
class Texts(StageAnswers):
    """A reader's. A text scores as its least certain character does. A skipped object has "" and 0."""

    texts: list[str]
    scores: NDArray[np.float32]

    def to_dicts(self) -> list[Any]:
        pairs = zip(self.texts, decimals(self.scores), strict=True)
        return [{"text": text, "score": score} if score else None for text, score in pairs]

    def captions(self, row: int) -> list[Caption]:
        return [(self.texts[row], float(self.scores[row]))] if self.texts[row] else []


@dataclass(frozen=True, eq=False)
class Vectors(StageAnswers):
    """Embeddings of unit length. A skipped object has zeros."""

    vectors: NDArray[np.float32]  # [N,D]

    def to_dicts(self) -> list[Any]:
        return [{"vector": vector} if any(vector) else None for vector in decimals(self.vectors)]

    def captions(self, row: int) -> list[Caption]:
        return []


def read_answers(stage: StageDescription, part: Callable[[str, str], Any]) -> StageAnswers:
    """`part` gives one of the stage's tensors, from the end of its name and its type."""
    if stage.kind == "class":
        class_ids = part("classes", "int32")
        return BestClasses(class_ids, part("scores", "float32"), labels_of(class_ids, stage.labels, -1))
    if stage.kind == "labels":
        return LabelScores(part("scores", "float32"), stage.labels)
    if stage.kind == "text":
        return Texts(Labels(text.decode() for text in part("text", "bytes")), part("scores", "float32"))
    return Vectors(part("vector", "float32"))


def labels_of(class_ids: NDArray[np.int32], labels: Sequence[str], skipped: int | None = None) -> Labels:
    numbers = class_ids.tolist()
    known = {number: labels[number] for number in set(numbers) if 0 <= number < len(labels)} | {skipped: ""}
    try:
        return Labels([known[number] for number in numbers])
    except KeyError:
        raise ServerError(
            f"the model gave a class that is not among its {len(labels)} labels; build it again"
        ) from None


def decimals(values: NDArray[np.float32]) -> Any:
    """The shortest decimals that read back as the same FP32 values: 0.9, not 0.8999999761581421."""
    return orjson.loads(orjson.dumps(np.ascontiguousarray(values), option=orjson.OPT_SERIALIZE_NUMPY))


def _held(scores: NDArray[np.float32]) -> list[int]:
    return sorted(np.flatnonzero(scores > LABEL_THRESHOLD).tolist(), key=lambda each: -scores[each])
