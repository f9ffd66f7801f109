"""A ready engine that ends in NMS, as a full detector: a small graph on each side adapts its tensors."""

from pathlib import Path

import numpy as np
import onnx

from boxwright.manifest import (
    CANDIDATES,
    PIXELS,
    Detector,
    Graph,
    Manifest,
    Plan,
    Recipe,
    Serving,
    ShapeRange,
    TensorSpec,
    with_usual_own_iou,
)
from boxwright_client.contract import DET_BOXES, DET_CLASSES, DET_SCORES, NUM_DETS
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.families import recipe_for
from boxwright_tools.building.graphs.builder import FRONT, HEAD, GraphBuilder, empty_model
from boxwright_tools.building.graphs.front import normalised_pixels
from boxwright_tools.building.graphs.surgery import declare
from boxwright_tools.building.source_options import SourceOptions, provenance_of
from boxwright_tools.building.tensors.engine_file import PLAN_FILE, read_engine_file
from boxwright_tools.building.tensors.engine_nms import read_nms
from boxwright_tools.building.tensors.engine_ports import EnginePorts, read_ports
from boxwright_tools.building.tensors.signature import describe, labels_of
from boxwright_tools.console import log
from boxwright_tools.repository.prepared_model import Prepared

_FRONT_FILE = "front.onnx"
_BACK_FILE = "back.onnx"
_END_TO_END = (NUM_DETS, DET_BOXES, DET_SCORES, DET_CLASSES)


def prepare_engine_detector(path: Path, options: SourceOptions) -> Prepared:
    file = read_engine_file(path)
    if options.family is None:
        raise BoxwrightError(
            f"{path.name} is an engine: give --tensors to serve it unchanged or, if its outputs are "
            f"{', '.join(_END_TO_END)}, give --family (such as yolov6) to serve it as a detector"
        )
    ports = read_ports(file.plan)
    results = _end_to_end_outputs(ports, path.name)
    image = _image_input(ports, path.name)
    recipe = recipe_for(options.family, _size(ports.ranges[image.name], options.size), options)
    count = results[DET_BOXES].shape[1]
    nms = read_nms(file.plan, count)
    labels = labels_of(file.metadata, options, nms.classes if nms else None)
    iou, score = options.engine_iou, options.engine_score
    if nms:
        iou, score = (
            nms.iou_threshold if iou is None else iou,
            nms.score_threshold if score is None else score,
        )
    detector = Detector(
        recipe=recipe,
        network=(
            Graph(file=_FRONT_FILE),
            Plan(file=PLAN_FILE, batched=ports.batched),
            Graph(file=_BACK_FILE),
        ),
        outputs=(TensorSpec(CANDIDATES, "float32", (count, 6)),),
        labels=labels,
        nms=True,  # again, so that a request can ask for a stricter IoU than the engine's
        own_iou_threshold=iou,
        own_score_threshold=score,
    )
    serving = Serving(device="gpu", max_batch=ports.max_batch) if ports.batched else Serving(device="gpu")
    manifest = Manifest(model=detector, serving=serving, provenance=provenance_of(path, options.family))
    manifest = with_usual_own_iou(manifest)
    if None in (iou, score):
        log.print(
            f"{path.name} does not show the thresholds of its NMS. If it was not exported with "
            f"--engine-iou {manifest.detector.own_iou_threshold:g} and "
            f"--engine-score {manifest.detector.own_score_threshold:g}, give those flags."
        )
    graphs = {_FRONT_FILE: front_graph(image, recipe), _BACK_FILE: back_graph(results)}
    return Prepared(manifest, graphs, {PLAN_FILE: file.plan})


def front_graph(image: TensorSpec, recipe: Recipe) -> onnx.ModelProto:
    """From PIXELS to the engine's input."""
    size = (recipe.height, recipe.width)
    output = declare(image.name, image.dtype, (3, *size))
    builder = GraphBuilder(empty_model("front", [declare(PIXELS, "uint8", (*size, 3))], [output]), FRONT)
    element = output.type.tensor_type.elem_type
    builder.op("Cast", normalised_pixels(builder, recipe), to=element, output=image.name)
    return builder.model


def back_graph(results: dict[str, TensorSpec]) -> onnx.ModelProto:
    """From the engine's four outputs to CANDIDATES. Rows past `num_dets` may hold anything, even NaN."""
    count = results[DET_BOXES].shape[1]
    inputs = [declare(spec.name, spec.dtype, spec.shape[1:]) for spec in results.values()]
    builder = GraphBuilder(empty_model("back", inputs, [declare(CANDIDATES, "float32", (count, 6))]), HEAD)
    columns = [builder.reshape(builder.cast(name), 0, count, 1) for name in (DET_SCORES, DET_CLASSES)]
    rows = builder.concat([builder.cast(DET_BOXES), *columns], axis=2)
    row_numbers = np.arange(count, dtype=np.float32).reshape(1, count, 1)
    counted = builder.op("Less", row_numbers, builder.reshape(builder.cast(NUM_DETS), 0, 1, 1))
    builder.op("Where", counted, rows, np.zeros((1, 1, 1), np.float32), output=CANDIDATES)
    return builder.model


def _end_to_end_outputs(ports: EnginePorts, source: str) -> dict[str, TensorSpec]:
    results = {spec.name: spec for spec in ports.signature.outputs if spec.name in _END_TO_END}
    sides = [results[name].shape[1:] for name in _END_TO_END if name in results]
    count = sides[-1][0] if sides and sides[-1] else 0
    if count < 1 or sides != [(1,), (count, 4), (count,), (count,)]:
        raise BoxwrightError(
            f"{source} gives {', '.join(map(describe, ports.signature.outputs))}. As a detector an engine "
            f"must give {NUM_DETS} [B,1], {DET_BOXES} [B,K,4], {DET_SCORES} [B,K] and {DET_CLASSES} [B,K] "
            "with a fixed K: use --tensors, or build from the ONNX file"
        )
    return results


def _image_input(ports: EnginePorts, source: str) -> TensorSpec:
    image, *others = ports.signature.inputs
    is_image = len(image.shape) == 4 and image.shape[1] == 3 and image.dtype in ("float32", "float16")
    if others or not is_image or image.name in (PIXELS, CANDIDATES):
        raise BoxwrightError(
            f"{source} takes {', '.join(map(describe, ports.signature.inputs))}. As a detector an engine "
            f"must take one float [B,3,H,W] image, named neither {PIXELS} nor {CANDIDATES}: use --tensors"
        )
    if not ports.batched and image.shape[0] != 1:
        raise BoxwrightError(
            f"{source} needs a batch of {ports.ranges[image.name].smallest[0]} or more, so it cannot answer "
            "one picture: build it with a batch of 1, or with a dynamic batch that starts at 1"
        )
    return image


def _size(accepted: ShapeRange, wanted: tuple[int, int] | None) -> tuple[int, int]:
    height, width = wanted or accepted.usual[2:]
    (low_height, low_width), (high_height, high_width) = accepted.smallest[2:], accepted.largest[2:]
    if not (low_height <= height <= high_height and low_width <= width <= high_width):
        raise BoxwrightError(
            f"--size {height}x{width} is outside what the engine was built for, "
            f"{low_height}x{low_width} to {high_height}x{high_width}"
        )
    return height, width
