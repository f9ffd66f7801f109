"""The nodes that turn the values behind a head's classes into the fields that the backend serves."""

from collections.abc import Callable

from boxwright.manifest import Field
from boxwright_client import contract
from boxwright_tools.families.head import Head, HeadBuilder

_POINT_WIDTH = 3


def _with_keypoints(builder: HeadBuilder, head: Head, values: str) -> Head:
    count, width = builder.export.task.shape
    exact = builder.exact
    if width < _POINT_WIDTH:
        # A point with no confidence gets 1.
        points = exact.reshape(values, 0, 0, count, width)
        points = exact.op("Pad", points, exact.integers(0, 0, 0, 0, 0, 0, 0, 1), 1.0)
        values = exact.reshape(points, 0, 0, count * _POINT_WIDTH)
    field = Field(output=contract.DET_KEYPOINTS, shape=(count, _POINT_WIDTH), geometry="points")
    return head._replace(fields=(field,), field_values=values)


def _with_oriented_boxes(builder: HeadBuilder, head: Head, angles: str) -> Head:
    """The head's boxes are still a centre and a size. They become the upright boxes that enclose them."""
    exact = builder.exact
    centres, sides, rest = (exact.slice(head.candidates, 2, start, start + 2) for start in (0, 2, 4))
    cos, sin = (exact.op("Abs", exact.op(function, angles)) for function in ("Cos", "Sin"))
    exchanged = exact.op("Gather", sides, exact.integers(1, 0), axis=2)
    reach = exact.op("Add", exact.op("Mul", sides, cos), exact.op("Mul", exchanged, sin))
    return head._replace(
        candidates=exact.concat([builder.corners_around(centres, reach, 2), rest], 2),
        fields=(Field(output=contract.DET_ORIENTED, shape=(5,), geometry="oriented_box"),),
        field_values=exact.concat([centres, sides, angles], 2),
    )


# By task. Each is given a head of plain boxes, and the further values as [B,A,width].
FIELD_HEADS: dict[contract.Task, Callable[[HeadBuilder, Head, str], Head]] = {
    "pose": _with_keypoints,
    "oriented": _with_oriented_boxes,
}
