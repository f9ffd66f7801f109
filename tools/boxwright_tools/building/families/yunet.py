"""YuNet, the face detector of libfacedetection and OpenCV: undecoded outputs for each of three strides."""

from boxwright_tools.building.families.export import Export
from boxwright_tools.building.families.family import UNSCALED, Family, Match
from boxwright_tools.building.families.head import ClassScores, Head, HeadBuilder

_STRIDES = (8, 16, 32)


def _match(export: Export) -> Match | None:
    needed = {f"{kind}_{stride}" for kind in ("cls", "obj", "bbox") for stride in _STRIDES}
    if needed <= set(export.outputs) and all(len(shape) == 3 for shape in export.shapes):
        return Match("YuNet's outputs cls, obj and bbox at strides 8, 16 and 32", certain=True)
    return None


def _head(head: HeadBuilder) -> Head:
    """The five landmarks are left out, so that a face is a box like any other."""
    exact = head.exact
    classes, objectness, boxes = (
        exact.concat([f"{kind}_{stride}" for stride in _STRIDES], 1) for kind in ("cls", "obj", "bbox")
    )
    corners = head.from_cells(exact.slice(boxes, 2, 0, 2), exact.slice(boxes, 2, 2, 4), _STRIDES)
    scores = exact.op("Sqrt", exact.op("Mul", classes, objectness))
    count = sum(head.export.trace.shapes[f"cls_{stride}"][1] for stride in _STRIDES)
    return head.scored(corners, ClassScores(scores, 2, count), head.export.trace.shapes["cls_8"][2])


YUNET = Family(
    "yunet",
    _match,
    _head,
    recipe={"placement": "top_left", "pad": (0, 0, 0), "channel_order": "bgr", **UNSCALED},
    decodes=True,
    labels=("face",),
)
