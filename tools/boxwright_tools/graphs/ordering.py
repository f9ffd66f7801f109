"""Puts a graph's nodes in running order, which ONNX demands and ONNX Runtime's FP16 converter ignores."""

import graphlib
import heapq

import onnx

from boxwright_client.errors import BoxwrightError
from boxwright_tools.graphs import editing


def sort_nodes(graph: onnx.GraphProto) -> None:
    """Nodes that are in order stay as they are, because the families look for the last of a kind."""
    for node in graph.node:
        for body in editing.subgraphs(node):
            sort_nodes(body)
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    needs = {
        index: [makers[name] for name in editing.reads(node) if name in makers]
        for index, node in enumerate(graph.node)
    }
    sorter = graphlib.TopologicalSorter(needs)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        output = graph.node[error.args[1][0]].output[0]
        raise BoxwrightError(f"the graph is damaged: {output!r} is computed from itself") from error
    order: list[int] = []
    ready: list[int] = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    if order != sorted(order):
        editing.replace_all(graph.node, [graph.node[index] for index in order])
