"""The kinds of answer that a stage gives: how each is read from a network, held in rows, and served.

A kept row is the columns of a candidate, its fields, its parent if the model has parents, and its answers.
The client's `stage_answers.py` reads the tensors.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright.manifest import CANDIDATE_COLUMNS, KEPT_COLUMNS, Answer, Detector, TensorSpec
from boxwright_client import contract

_Floats = NDArray[np.float32]


class _Kind(NamedTuple):
    """An answer's columns are all zero for an object that its stage skipped."""

    width: Callable[[int], int]  # its columns, from the answer's `size`
    read: Callable[[_Floats], _Floats]  # from its head's [N,A,6+F] candidates to its [N,width] columns
    # From those columns to its tensors, each by the end of its name.
    tensors: Callable[[Answer, _Floats], dict[str, NDArray[Any]]]


def _best_class(candidates: _Floats) -> _Floats:
    best = candidates[..., 4].argmax(axis=1)
    return np.column_stack([candidates[np.arange(len(best)), best, 4], best.astype(np.float32)])


def _class_tensors(_: Answer, columns: _Floats) -> dict[str, NDArray[Any]]:
    scores = columns[:, 0].copy()
    return {"classes": np.where(scores > 0, columns[:, 1], -1).astype(np.int32), "scores": scores}


def _further_columns(candidates: _Floats) -> _Floats:
    return candidates[:, 0, CANDIDATE_COLUMNS:]


def _text_tensors(answer: Answer, columns: _Floats) -> dict[str, NDArray[Any]]:
    """After the score, each step has its character's place in the alphabet from 1, or 0 for none."""
    alphabet, steps = answer.labels, columns[:, 1:].astype(int).tolist()
    texts = ["".join([alphabet[code - 1] for code in codes if code]).strip().encode() for codes in steps]
    return {"text": np.array(texts, object), "scores": columns[:, 0].copy()}


_KINDS: dict[contract.AnswerKind, _Kind] = {
    "class": _Kind(lambda _: 2, _best_class, _class_tensors),
    "labels": _Kind(int, lambda candidates: candidates[..., 4], lambda _, own: {"scores": own.copy()}),
    "text": _Kind(lambda steps: 1 + steps, _further_columns, _text_tensors),
    "vector": _Kind(int, _further_columns, lambda _, own: {"vector": own.copy()}),
}


def width_of(answers: Sequence[Answer]) -> int:
    return sum(_KINDS[answer.kind].width(answer.size) for answer in answers)


def fields_end(model: Detector) -> int:
    """The column of a kept row after its fields, which holds its parent if it has one."""
    return KEPT_COLUMNS + sum(math.prod(field.shape) for field in model.served_fields)


def kept_columns(model: Detector) -> int:
    return fields_end(model) + model.serves_parents + width_of(model.served_answers)


def read_answers(answers: Sequence[Answer], candidates: _Floats) -> _Floats:
    """One network's [N,A,6+F] candidates as the columns of its answers."""
    heads = np.split(candidates, np.cumsum([answer.size for answer in answers[:-1]], dtype=int), axis=1)
    return np.hstack([_KINDS[answer.kind].read(head) for answer, head in zip(answers, heads, strict=True)])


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
