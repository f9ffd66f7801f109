"""The nodes that both stages use to turn their best scores and box offsets into candidates."""

import math

from boxwright.manifest import WINDOW
from boxwright_tools.graphs.builder import GraphBuilder

# torchvision lets a box grow by this factor at most.
_MOST_GROWTH = 1000 / 16


def best(head: GraphBuilder, scores: str, count: int) -> tuple[str, str]:
    """The `count` highest of [B,N] scores and their places, each [B,count,1]."""
    values = head.op("TopK", scores, head.integers(count), axis=1)
    places = f"{values}/places"
    head.model.graph.node[-1].output.append(places)
    return head.reshape(values, 0, count, 1), head.reshape(places, 0, count, 1)


def rows_at(head: GraphBuilder, table: str, places: str, width: int) -> str:
    """The first `width` columns of each image's own rows: [B,N,W] and [B,K,1] give [B,K,width]."""
    return head.op("GatherElements", table, head.op("Expand", places, head.integers(1, 1, width)), axis=1)


def candidates(head: GraphBuilder, boxes: str, scores: str, classes: str, least_side: float) -> str:
    """[B,K,6], clipped to the picture. A box that this leaves too thin becomes filler."""
    floor, ceiling = (
        head.reshape(head.op("Gather", WINDOW, head.integers(x, x + 1, x, x + 1), axis=1), 0, 1, 4)
        for x in (0, 2)
    )
    clipped = head.op("Min", head.op("Max", boxes, floor), ceiling)
    low, high = _halves(head, clipped)
    thick = head.op("Less", head.reduce_max(head.op("Sub", low, high), 2), -least_side)
    return head.concat([clipped, head.op("Mul", scores, head.cast(thick)), classes], axis=2)


def moved(head: GraphBuilder, boxes: str, offsets: str) -> str:
    """[B,K,4] corners, shifted by shares of their sides and grown by logarithms."""
    low, high = _halves(head, boxes)
    shift, growth = _halves(head, offsets)
    sides = head.op("Sub", high, low)
    centre = head.op("Add", low, head.op("Mul", head.op("Add", shift, 0.5), sides))
    factor = head.op("Exp", head.op("Min", growth, math.log(_MOST_GROWTH)))
    reach = head.op("Mul", head.op("Mul", factor, sides), 0.5)
    return head.concat([head.op("Sub", centre, reach), head.op("Add", centre, reach)], axis=2)


def _halves(head: GraphBuilder, boxes: str) -> tuple[str, str]:
    return head.slice(boxes, 2, 0, 2), head.slice(boxes, 2, 2, 4)
