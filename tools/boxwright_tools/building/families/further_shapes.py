"""Gives an export with open sides further input shapes, in which common pictures need less padding."""

import math
from contextlib import suppress
from dataclasses import replace

import cv2
import numpy as np
import onnx
from msgspec import structs
from onnx import helper

from boxwright.geometry import place
from boxwright.manifest import Recipe, Shape, TensorSpec
from boxwright_client.errors import BoxwrightError
from boxwright_client.overlap import pairwise_iou
from boxwright_tools.building.families.checks.photo_runs import GraphRunner, PaddedPicture, Rows
from boxwright_tools.building.families.checks.plausibility import CONFIDENT
from boxwright_tools.building.families.export import Export
from boxwright_tools.building.families.family import ExportReading
from boxwright_tools.building.families.wrapper import wrap_graph
from boxwright_tools.building.graphs import surgery
from boxwright_tools.console import log
from boxwright_tools.datasets.sample_pictures import collage
from boxwright_tools.repository.prepared_model import Prepared

# Each is a picture's height and width.
_VIDEO, _PHOTO = (1080, 1920), (1200, 1600)
# A smaller network's time goes mostly on starting a batch. Splitting photos over two shapes would slow it.
_MULTIPLICATIONS_OF_A_LARGE_NETWORK = 20e9
# Most networks need sides that are multiples of the first. Those with a further, coarser map need the second.
_STRIDES = (32, 64)
# A shape must save a tenth of the next larger one's work. It saves none if the graph resizes its own input.
_MOST_WORK = 0.9
_OBJECTS_COMPARED = 20
_LEAST_OVERLAP = 0.7


def with_further_shapes(prepared: Prepared, reading: ExportReading) -> Prepared:
    """`prepared` is what `wrap` made of `reading`. A shape in which the graph fails is left out."""
    export, detector = reading.export, prepared.manifest.detector
    has_open_sides = export.picture.height == export.picture.width == -1 and not reading.options.size
    if not has_open_sides or detector.recipe.resize != "fit" or detector.classifies:
        return prepared
    (usual,) = prepared.graphs.values()
    work = _multiplications(export)
    shapes, constants = [], {}
    for picture in (_PHOTO, _VIDEO) if work >= _MULTIPLICATIONS_OF_A_LARGE_NETWORK else (_VIDEO,):
        for recipe in _recipes_for(detector.recipe, picture):
            smaller = replace(export, size=(recipe.height, recipe.width))
            with suppress(BoxwrightError):
                if _multiplications(smaller) > _MOST_WORK * work:
                    break
                graph, _, _ = wrap_graph(replace(reading, export=smaller, recipe=recipe))
                changes = _changes(usual, graph)
                if changes and (
                    reading.options.skip_checks or _agrees(usual, graph, detector.recipe, recipe)
                ):
                    shapes.append(_shape(recipe, graph))
                    constants[shapes[-1].file], work = changes, _multiplications(smaller)
                break
    if shapes:
        sizes = " or ".join(f"{shape.height}x{shape.width}" for shape in shapes)
        log.print(f"A picture that fits in {sizes} will run at that size, with less padding.")
    model = structs.replace(detector, shapes=tuple(shapes))
    return replace(prepared, manifest=structs.replace(prepared.manifest, model=model), constants=constants)


def _recipes_for(usual: Recipe, picture: tuple[int, int]) -> list[Recipe]:
    """For each stride, the smallest input that holds the picture at its usual scale, if that saves enough."""
    placed, recipes = place(usual, *picture), []
    for stride in _STRIDES:
        height, width = (
            min(most, stride * math.ceil((side + 2 * usual.margin) / stride))
            for side, most in ((placed.height, usual.height), (placed.width, usual.width))
        )
        if height * width <= _MOST_WORK * usual.height * usual.width:
            recipes.append(structs.replace(usual, height=height, width=width))
    return list(dict.fromkeys(recipes))


def _multiplications(export: Export) -> float:
    """In the convolutions, for one picture."""
    shapes = export.trace.shapes
    weights = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}  # which input of each operator
    return sum(
        math.prod(shapes[node.output[0]][1:]) * math.prod(shapes[node.input[weights[node.op_type]]][1:])
        for node in surgery.nodes_of(export.model, *weights)
    )


def _changes(usual: onnx.ModelProto, other: onnx.ModelProto) -> onnx.ModelProto | None:
    """The file of a `Shape`. None unless the graphs differ only in constants that no layer has as weights."""
    known = {constant.name: constant for constant in usual.graph.initializer}
    if usual.graph.node != other.graph.node or known.keys() != {c.name for c in other.graph.initializer}:
        return None
    changed = [constant for constant in other.graph.initializer if constant != known[constant.name]]
    layers = surgery.nodes_of(usual, "Conv", "ConvTranspose", "Gemm", "MatMul")
    if {name for layer in layers for name in layer.input} & {constant.name for constant in changed}:
        return None
    return helper.make_model(helper.make_graph([], "shape", other.graph.input, other.graph.output, changed))


def _agrees(usual: onnx.ModelProto, other: onnx.ModelProto, usual_recipe: Recipe, recipe: Recipe) -> bool:
    """Whether both find the same objects in our photos. A graph may run at any size and suit only its own."""
    photo = cv2.resize(collage(), (recipe.width, recipe.height), interpolation=cv2.INTER_AREA)
    padded = np.full((usual_recipe.height, usual_recipe.width, 3), recipe.pad, np.uint8)
    padded[: recipe.height, : recipe.width] = photo
    expected, found = (
        GraphRunner(graph, None).candidates(PaddedPicture(pixels, (0, 0, recipe.width, recipe.height)))
        for graph, pixels in ((usual, padded), (other, np.asarray(photo, np.uint8)))
    )
    return _are_among(expected, found) and _are_among(found, expected)


def _are_among(rows: Rows, others: Rows) -> bool:
    """Whether most of the best rows have a like among `others`. Padding changes the scores a little."""
    best = rows[np.argsort(-rows[:, 4])[:_OBJECTS_COMPARED]]
    best, others = best[best[:, 4] > CONFIDENT], others[others[:, 4] > CONFIDENT / 4]
    alike = (pairwise_iou(best[:, :4], others[:, :4]) > _LEAST_OVERLAP) & (best[:, 5:6] == others[:, 5])
    return 4 * int(alike.any(axis=1).sum()) >= 3 * len(best)


def _shape(recipe: Recipe, graph: onnx.ModelProto) -> Shape:
    outputs = (
        TensorSpec(each.name, "float32", surgery.declared_shape(each)[1:]) for each in graph.graph.output
    )
    file = f"shape_{recipe.height}x{recipe.width}.onnx"
    return Shape(height=recipe.height, width=recipe.width, file=file, outputs=tuple(outputs))
