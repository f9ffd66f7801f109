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


# By task. Each is given a head of plain boxes, and the further values as [B,A,width].
FIELD_HEADS: dict[contract.Task, Callable[[HeadBuilder, Head, str], Head]] = {"pose": _with_keypoints}
