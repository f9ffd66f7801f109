"""The kinds of answer that a stage gives: how each is read from a network, held in rows, and served.

A kept row is the columns of a candidate, its fields, its parent if the model has parents, and its answers.
The client's `stage_answers.py` reads the tensors.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright.manifest import CANDIDATE_COLUMNS, KEPT_COLUMNS, Answer, Detector, TensorSpec
from boxwright_client import contract

_Floats = NDArray[np.float32]


class _Kind(NamedTuple):
    """An answer's columns are all zero for an object that its stage skipped."""

    width: Callable[[int], int]  # its columns, from the answer's `size`
    read: Callable[[_Floats], _Floats]  # from its share of the network's values, to its [N,width] columns
    # From those columns to its tensors, each by the end of its name.
    tensors: Callable[[Answer, _Floats], dict[str, NDArray[Any]]]


def _best_class(scores: _Floats) -> _Floats:
    best = scores.argmax(axis=1)
    return np.array([scores[np.arange(len(best)), best], best], np.float32).T


def _class_tensors(_: Answer, columns: _Floats) -> dict[str, NDArray[Any]]:
    scores = columns[:, 0].copy()
    return {"classes": np.where(scores > 0, columns[:, 1], -1).astype(np.int32), "scores": scores}


def _text_tensors(answer: Answer, columns: _Floats) -> dict[str, NDArray[Any]]:
    """After the score, each step has its character's place in the alphabet from 1, or 0 for none."""
    alphabet, steps = answer.labels, columns[:, 1:].astype(int).tolist()
    texts = ["".join([alphabet[code - 1] for code in codes if code]).strip().encode() for codes in steps]
    return {"text": np.array(texts, object), "scores": columns[:, 0].copy()}


_KINDS: dict[contract.AnswerKind, _Kind] = {
    "class": _Kind(lambda _: 2, _best_class, _class_tensors),
    "labels": _Kind(int, np.asarray, lambda _, own: {"scores": own.copy()}),
    "text": _Kind(lambda steps: 1 + steps, np.asarray, _text_tensors),
    "vector": _Kind(int, np.asarray, lambda _, own: {"vector": own.copy()}),
}


def width_of(answers: Sequence[Answer]) -> int:
    return sum(_KINDS[answer.kind].width(answer.size) for answer in answers)


def fields_end(model: Detector) -> int:
    """The column of a kept row after its fields, which holds its parent if it has one."""
    return KEPT_COLUMNS + sum(math.prod(field.shape) for field in model.served_fields)


def kept_columns(model: Detector) -> int:
    return fields_end(model) + model.serves_parents + width_of(model.served_answers)


def value_columns(model: Detector) -> range:
    """The columns of a stage's candidates that its answers are read from: the score, or all further ones."""
    width = model.outputs[0].shape[1]
    return range(CANDIDATE_COLUMNS, width) if model.task in ("text", "embedding") else range(4, 5)


def read_answers(answers: Sequence[Answer], values: _Floats) -> _Floats:
    """The columns of one network's answers, from its `value_columns` with a row for each object."""
    bounds = pairwise([*accumulate([answer.size for answer in answers[:-1]], initial=0), None])
    heads = [values[:, start:stop] for start, stop in bounds]
    columns = [_KINDS[answer.kind].read(head) for answer, head in zip(answers, heads, strict=True)]
    return np.concatenate(columns, axis=1)


def answer_tensors(answers: Sequence[Answer], kept: _Floats) -> Iterator[tuple[str, NDArray[Any]]]:
    """The name and values of each tensor of the answers in the last columns of `kept`."""
    start = kept.shape[1] - width_of(answers)
    for answer in answers:
        kind = _KINDS[answer.kind]
        stop = start + kind.width(answer.size)
        for part, values in kind.tensors(answer, kept[:, start:stop]).items():
            yield contract.answer_output(answer.name, part), values
        start = stop


def answer_outputs(answers: Sequence[Answer]) -> list[TensorSpec]:
    return [
        TensorSpec(name, "bytes" if values.dtype == object else values.dtype.name, (-1, *values.shape[1:]))
        for name, values in answer_tensors(answers, np.zeros((0, width_of(answers)), np.float32))
    ]
