"""Embeddings: one candidate for the whole picture, followed by a vector of unit length."""

from dataclasses import replace

import numpy as np

from boxwright.manifest import Answer
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.families.classifier import CLASSIFIER, WHOLE_PICTURE
from boxwright_tools.building.families.family import Match
from boxwright_tools.building.families.head import Head, HeadBuilder
from boxwright_tools.building.families.task import EMBEDDING_FAMILY, are_class_scores

_SHORTEST = 1e-12


def one_candidate(head: HeadBuilder, values: str, answer: Answer, width: int) -> Head:
    """`values` is [B,1,width]. The candidate always scores 1, so that no threshold hides its answer."""
    exact = head.exact
    row = np.array([*WHOLE_PICTURE, 1, 0, *[0] * width], np.float32)
    after_the_box = exact.op("Pad", values, exact.integers(0, 0, len(row) - width, 0, 0, 0))
    return Head(exact.op("Add", after_the_box, row), 1, nms=False, answers=(answer,))


def _vector(head: HeadBuilder) -> tuple[str, int]:
    """The first output that is a vector or, failing that, a transformer's first token: [B,1,D], and D."""
    outputs = dict(zip(head.export.outputs, head.export.shapes, strict=True))
    for name, shape in outputs.items():
        if are_class_scores([shape]):
            return head.exact.reshape(name, 0, 1, shape[1]), shape[1]
    for name, shape in outputs.items():
        if len(shape) == 3:
            return head.pick.slice(name, 1, 0, 1), shape[2]
    found = ", ".join(f"{name} {list(shape)}" for name, shape in outputs.items())
    raise BoxwrightError(f"an embedding is an output [B,D] or [B,tokens,D], but the graph gives {found:.300}")


def _head(head: HeadBuilder) -> Head:
    exact, (vector, size) = head.exact, _vector(head)
    length = exact.op("Max", exact.reduce("ReduceL2", vector, 2), _SHORTEST)
    answer = Answer(name=EMBEDDING_FAMILY, kind="vector", size=size)
    return one_candidate(head, exact.op("Div", vector, length), answer, size)


EMBEDDING = replace(
    CLASSIFIER, name=EMBEDDING_FAMILY, match=lambda _: Match("its metadata", certain=True), head=_head
)
