"""Gives a wrapped graph a dynamic batch and otherwise constant shapes, and proves it by a trial."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.graphs import surgery
from boxwright_tools.building.graphs.builder import FRONT, PICK, GraphBuilder
from boxwright_tools.building.graphs.shape_trace import GraphRunError, Trace, Tracer

# After one of these operators, a shape may depend on what is in the picture.
_RAGGED = {"Compress", "Loop", "NonMaxSuppression", "NonZero", "Unique"}
# Batching may change a result by this share of the difference between two pictures' results.
_TOLERANCE = 0.02
_ROUNDING = 1e-5
_LARGEST_TOP_K = 1000


def settle_shapes(model: onnx.ModelProto, export_batch: int | None) -> tuple[onnx.ModelProto, bool]:
    """The finished graph, and whether it takes more than one picture at a time.

    `model` takes PIXELS. `export_batch` is the batch size that the export fixed, if it fixed one.
    """
    tracer = Tracer(model, _shape_arithmetic(model))
    solos = [tracer.run([seed] * (export_batch or 1)) for seed in (0, 1)]
    for attempt in _attempts(model, tracer, solos[0], export_batch):
        with suppress(GraphRunError):
            if _same_results(attempt, solos):
                return _declared(attempt, solos[0], surgery.BATCH), True
    if (export_batch or 1) > 1:
        raise BoxwrightError(
            f"this graph runs only on exactly {export_batch} pictures; export it with a dynamic batch, or 1"
        )
    return _declared(_folded(model, solos), solos[0], 1), False


def _attempts(
    model: onnx.ModelProto, tracer: Tracer, solo: Trace, export_batch: int | None
) -> Iterator[onnx.ModelProto]:
    if export_batch is None:
        with suppress(GraphRunError):
            yield _folded(model, [solo, tracer.run([1, 0])])
    # Exports that declare a dynamic batch may still have a fixed one inside.
    with suppress(GraphRunError):
        freed = _freed(model, solo, export_batch or 1)
        tracer = Tracer(freed, _shape_arithmetic(freed))
        yield _folded(freed, [tracer.run([0]), tracer.run([1, 0])])


def _shape_arithmetic(model: onnx.ModelProto) -> list[str]:
    """The tensors that depend on shapes and on nothing else that varies."""
    from_shapes = surgery.after(model, *surgery.SHAPE_READERS)
    return sorted(from_shapes - surgery.after(model, *_RAGGED) - surgery.activations(model))


def _folded(model: onnx.ModelProto, traces: list[Trace]) -> onnx.ModelProto:
    """Replace the shape arithmetic that came out the same in both traces with its result."""
    first, second = traces
    folded = surgery.copy_of(model)
    arithmetic = set(_shape_arithmetic(model))
    steady = {
        name
        for name in arithmetic
        if isinstance(first.values[name], np.ndarray)
        and np.array_equal(first.values[name], second.values[name])
    }
    builder = GraphBuilder(folded, PICK)
    for index, node in reversed(list(enumerate(folded.graph.node))):
        if steady.issuperset(node.output) and node.op_type not in surgery.QUANTISERS:
            folded.graph.initializer.extend(numpy_helper.from_array(first.values[n], n) for n in node.output)
            del folded.graph.node[index]
        elif node.op_type == "Reshape" and node.input[1] in arithmetic:
            _fix_target(builder, node, first, second)
    surgery.prune(folded)
    return folded


def _fix_target(builder: GraphBuilder, reshape: onnx.NodeProto, first: Trace, second: Trace) -> None:
    """Gives a Reshape a constant target shape, if only one side of its result depends on the batch size."""
    source, result = reshape.input[0], reshape.output[0]
    sides = zip(first.shapes[result], second.shapes[result], strict=True)
    target = [one if one == other else -1 for one, other in sides]
    if target.count(-1) == 1 and 0 not in target:
        if target[0] == -1 and all(t.shapes[source][:1] == t.shapes[result][:1] for t in (first, second)):
            target[0] = 0
        _retarget(builder, reshape, target)


def _retarget(builder: GraphBuilder, reshape: onnx.NodeProto, target: list[int]) -> None:
    reshape.input[1] = builder.integers(*target)
    del reshape.attribute[:]  # `allowzero` would make a 0 mean an empty side.


def _freed(model: onnx.ModelProto, trace: Trace, batch: int) -> onnx.ModelProto:
    """A copy without the fixed batch size that exporters write into Reshape, Resize and Concat."""
    freed = surgery.copy_of(model)
    builder = GraphBuilder(freed, PICK)
    fed = (node.output[0] for node in model.graph.node if node.name.startswith(FRONT))
    varying = surgery.descendants(model, fed, stop_at=surgery.SHAPE_READERS)
    del freed.graph.node[:]
    for original in model.graph.node:
        node = copy.deepcopy(original)
        if node.op_type == "Concat" and not varying.isdisjoint(node.input):
            _grow_constant_pieces(builder, node, trace, varying)
        elif node.op_type in ("Reshape", "Resize") and node.input[0] in varying:
            _free_target(builder, node, trace, batch)
        freed.graph.node.append(node)
    surgery.prune(freed)
    return freed


def _free_target(builder: GraphBuilder, node: onnx.NodeProto, trace: Trace, batch: int) -> None:
    before, after = trace.shapes[node.input[0]], trace.shapes[node.output[0]]
    if node.op_type == "Reshape" and after:
        _retarget(builder, node, [0 if before[:1] == after[:1] == (batch,) else -1, *after[1:]])
    elif node.op_type == "Resize" and any(node.input[3:]) and not surgery.attribute(node, "axes"):
        node.input[2:] = [builder.constant(np.divide(after, before))]


def _grow_constant_pieces(
    builder: GraphBuilder, concat: onnx.NodeProto, trace: Trace, varying: set[str]
) -> None:
    """Expands constant inputs, such as YOLOv6's objectness, to the batch size. Concat does not broadcast."""
    rank = len(trace.shapes[concat.output[0]])
    if surgery.attribute(concat, "axis") % rank == 0 or varying.issuperset(concat.input):
        return
    leader = next(name for name in concat.input if name in varying)
    batch = builder.slice(builder.op("Shape", leader), 0, 0, 1)
    shape = builder.concat([batch, builder.integers(*[1] * (rank - 1))], 0)
    concat.input[:] = [
        name if name in varying else builder.op("Expand", builder.slice(name, 0, 0, 1), shape)
        for name in concat.input
    ]


def _same_results(model: onnx.ModelProto, solos: list[Trace]) -> bool:
    seeds = [1, 0, 0]
    together = Tracer(model).run(seeds).values
    return all(
        _agree(together[name], [solo.values[name][0] for solo in solos], seeds)
        for name in (output.name for output in model.graph.output)
    )


def _agree(batch: NDArray[Any], alone: list[NDArray[Any]], seeds: list[int]) -> bool:
    expected = np.nan_to_num(np.stack([alone[seed] for seed in seeds]).astype(np.float64))
    if batch.shape != expected.shape:
        return False
    found = np.nan_to_num(batch)
    if found.ndim == 3 and found.shape[1] <= _LARGEST_TOP_K:
        # A near-tie at the end of a top-K decides which rows are there at all.
        expected = expected[:, : found.shape[1] - found.shape[1] // 10]
        found = np.stack([_in_order_of(wanted, rows) for wanted, rows in zip(expected, found, strict=True)])
    # Each column has a scale of its own.
    columns = (-1, expected.shape[-1])
    error = np.abs(found - expected).reshape(columns).mean(axis=0)
    apart = np.abs(expected[0] - expected[1]).reshape(columns).mean(axis=0)
    size = np.abs(expected).reshape(columns).mean(axis=0)
    return bool((error <= _TOLERANCE * apart + _ROUNDING * size).all())


def _in_order_of(wanted: NDArray[Any], rows: NDArray[Any]) -> NDArray[Any]:
    """The nearest of `rows` to each wanted row. A batch rounds differently, which reorders near ties."""
    return np.stack([rows[np.abs(rows - row).sum(axis=1).argmin()] for row in wanted])


def _declared(model: onnx.ModelProto, trace: Trace, batch: int | str) -> onnx.ModelProto:
    graph = model.graph
    results = {output.name: trace.values[output.name] for output in graph.output}
    outputs = [
        surgery.declare(name, value.dtype.name, value.shape[1:], batch) for name, value in results.items()
    ]
    surgery.replace_all(graph.output, outputs)
    if isinstance(batch, int):
        for value in graph.input:
            value.type.tensor_type.shape.dim[0].dim_value = batch
    return model
