"""Wraps an exported Mask R-CNN, whose own NMS and RoIAlign stay, to give a fixed number of detections."""

import numpy as np
import onnx
from msgspec.structs import replace

from boxwright.manifest import (
    CANDIDATES,
    MASK_PLANES,
    Detector,
    Graph,
    Manifest,
    Provenance,
    Recipe,
    TensorSpec,
)
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.graphs import surgery
from boxwright_tools.building.graphs.builder import HEAD, GraphBuilder
from boxwright_tools.building.graphs.front import normalised_pixels, with_front
from boxwright_tools.building.graphs.nms import last_iou_threshold, last_score_threshold
from boxwright_tools.building.graphs.onnx_file import (
    GRAPH_FILE,
    metadata_of,
    normalised,
    report_widening,
    stored_precision,
)
from boxwright_tools.building.graphs.shape_trace import Trace, Tracer
from boxwright_tools.building.maskrcnn import layer_writer
from boxwright_tools.building.maskrcnn.conventions import (
    MMDEPLOY,
    ExportLayout,
    OutputNames,
    labels_with_background,
    read_layout,
)
from boxwright_tools.building.maskrcnn.roi_heads import DETECTION_COUNT
from boxwright_tools.building.source_options import SourceOptions
from boxwright_tools.console import log
from boxwright_tools.datasets.label_files import choose_labels, embedded_labels
from boxwright_tools.repository.prepared_model import Prepared

# How many rows come out depends on the picture, so pictures go through one at a time.
_GRAPH = Graph(file=GRAPH_FILE, batched=False)
_PLUGIN_DOMAINS = ("mmdeploy", "mmcv")


def prepare_onnx(model: onnx.ModelProto, options: SourceOptions, provenance: Provenance) -> Prepared:
    embedded = embedded_labels(metadata_of(model))
    report_widening(model)
    model = normalised(model)
    surgery.rename(model, {name: f"export/{name}" for name in (CANDIDATES, MASK_PLANES)})
    layout, outputs = read_layout(model)
    log.print(f"Recognised Mask R-CNN as {layout.name} exports it. A request can only tighten its own NMS.")
    outputs = outputs._replace(masks=_before_pasting(model, layout) or outputs.masks)
    surgery.keep_outputs(model, filter(None, outputs))
    _refuse_plugins(model)
    recipe = options.override(_recipe(model, layout, options.size))
    wrapped = _taking_pixels(model, recipe)
    trace = Tracer(wrapped).run([0])
    specs = _give_fixed_rows(wrapped, outputs, trace)
    classes = _classes_and_background(wrapped, trace)
    if layout.counts_background:
        labels = labels_with_background(options.labels, embedded, classes)
    else:
        labels = choose_labels(options.labels, embedded, classes - 1)
    masks = "canvas" if specs[1].shape[1:] == (recipe.height, recipe.width) else layout.masks
    detector = Detector(
        recipe=recipe,
        network=(_GRAPH,),
        outputs=specs,
        labels=labels,
        masks=masks,
        own_iou_threshold=last_iou_threshold(wrapped),
        own_score_threshold=last_score_threshold(wrapped),
    )
    manifest = Manifest(model=detector, precision=stored_precision(wrapped), provenance=provenance)
    return Prepared(manifest, {_GRAPH.file: wrapped})


def _before_pasting(model: onnx.ModelProto, layout: ExportLayout) -> str | None:
    """In a graph that pastes its masks, the small masks before that. They are much cheaper to serve."""
    mask_head = surgery.after(model, "ConvTranspose")
    readers = [n for n in surgery.nodes_of(model, *layout.paste_starts_with) if n.input[0] in mask_head]
    return readers[0].input[0] if len(readers) == 1 else None


def _refuse_plugins(model: onnx.ModelProto) -> None:
    plugins = sorted(
        {node.op_type for node in surgery.all_nodes(model.graph) if node.domain in _PLUGIN_DOMAINS}
    )
    if plugins:
        raise BoxwrightError(
            f"this graph needs MMDeploy's plugin library for {', '.join(plugins)}; export it again with the "
            "deploy config configs/mmdet/instance-seg/instance-seg_onnxruntime_dynamic.py, which sets "
            "backend_config type='onnxruntime', and with export_postprocess_mask=False"
        )


def _recipe(model: onnx.ModelProto, layout: ExportLayout, size: tuple[int, int] | None) -> Recipe:
    shape = surgery.declared_shape(model.graph.input[0])
    if len(shape) not in (3, 4) or shape[-3] not in (3, -1) or shape[:-3] not in ((), (1,), (-1,)):
        raise BoxwrightError(
            f"a Mask R-CNN takes [3,H,W] or [1,3,H,W], not {list(shape)}; export it with a batch of 1"
        )
    fixed = -1 not in shape[-2:]
    height, width = shape[-2:] if fixed else size or (layout.recipe.height, layout.recipe.width)
    if size not in (None, (height, width)):
        raise BoxwrightError(f"this graph only takes {height}x{width}: leave out --size, or export it again")
    # MMDeploy stretches pictures to a static export's size.
    return replace(
        layout.recipe, height=height, width=width, resize="stretch" if fixed and layout is MMDEPLOY else "fit"
    )


def _taking_pixels(model: onnx.ModelProto, recipe: Recipe) -> onnx.ModelProto:
    (picture,) = model.graph.input
    shape = (1, 3, recipe.height, recipe.width)[-len(surgery.declared_shape(picture)) :]
    wrapped = with_front(
        model,
        recipe,
        {picture.name: lambda front, _: front.reshape(normalised_pixels(front, recipe), *shape)},
    )
    surgery.prune(wrapped)
    wrapped.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    return wrapped


def _classes_and_background(model: onnx.ModelProto, trace: Trace) -> int:
    softmaxes = surgery.nodes_of(model, "Softmax")
    if not softmaxes:
        raise BoxwrightError(
            "this graph has Mask R-CNN's outputs but no softmax over classes, so it is another model, whose "
            "preprocessing is unknown; serve it with --tensors"
        )
    return trace.shapes[softmaxes[-1].output[0]][-1]


def _give_fixed_rows(
    model: onnx.ModelProto, outputs: OutputNames, trace: Trace
) -> tuple[TensorSpec, TensorSpec]:
    """Replace the outputs with the best detections, then zero rows."""
    head = GraphBuilder(model, HEAD)
    count = max(DETECTION_COUNT, trace.values[outputs.labels].size if outputs.scores is None else 0)
    plane = trace.shapes[outputs.masks][-2:]
    columns = [head.reshape(outputs.boxes, -1, 4 if outputs.scores else 5)]
    columns += [head.reshape(head.cast(name), -1, 1) for name in (outputs.scores, outputs.labels) if name]
    rows = head.concat([head.concat(columns, axis=1), head.constant(np.zeros((count, 6)))], axis=0)
    scores, places = layer_writer.best(head, head.reshape(head.slice(rows, 1, 4, 5), 1, -1), count)
    real = head.op("Greater", scores, 0.0)
    picked = head.op("Gather", rows, head.reshape(places, 1, count), axis=0)
    head.op("Where", real, picked, 0.0, output=CANDIDATES)
    # Filler rows read plane 0. The spare plane makes sure that it exists when nothing was found.
    spare = head.op("ConstantOfShape", head.integers(1, *plane))
    planes = head.concat([head.reshape(head.cast(outputs.masks), -1, *plane), spare], axis=0)
    places = head.op("Mul", places, head.cast(real, onnx.TensorProto.INT64))
    head.op("Gather", planes, head.reshape(places, 1, count), axis=0, output=MASK_PLANES)
    specs = TensorSpec(CANDIDATES, "float32", (count, 6)), TensorSpec(MASK_PLANES, "float32", (count, *plane))
    surgery.replace_all(
        model.graph.output, [surgery.declare(s.name, s.dtype, s.shape, batch=1) for s in specs]
    )
    return specs
