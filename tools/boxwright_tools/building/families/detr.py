"""DETR, RF-DETR, and RT-DETR with D-FINE and DEIM. Each has a fixed number of queries, and needs no NMS."""

from collections.abc import Mapping
from pathlib import Path

from boxwright.manifest import WINDOW
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.families import yolo
from boxwright_tools.building.families.export import Export
from boxwright_tools.building.families.export_metadata import stated_in_metadata
from boxwright_tools.building.families.family import IMAGENET, UNIT_RANGE, Family, Match
from boxwright_tools.building.families.head import ClassScores, Head, HeadBuilder
from boxwright_tools.building.families.picture_input import PIXEL_MASK
from boxwright_tools.building.graphs.surgery import MOVERS, QUANTISERS, attribute
from boxwright_tools.datasets.label_files import COCO, read_labels

_BOXES = "pred_boxes"
_RANKED = ("labels", "boxes", "scores")
# Under a softmax, the winning "no object" logit is above this. Under sigmoids, empty queries stay below it.
_FAINT_LOGIT = -1
_SMALLEST_PATCH = 8
_KEEPING_VALUES = MOVERS | QUANTISERS
_STRETCH = {"resize": "stretch", "interpolation": "antialiased"}
_RFDETR_BOXES, _RFDETR_LOGITS, _RFDETR_MASKS = "dets", "labels", "masks"


def _logits(export: Export) -> str | None:
    names = export.outputs
    return next((name for name in ("logits", "pred_logits") if name in names and _BOXES in names), None)


def _is_deformable(export: Export) -> bool:
    return export.has_operator("GridSample")


def _uses_sigmoids(export: Export, logits: str) -> bool:
    """Tells sigmoid scores, as in Conditional DETR, from a softmax, by the many queries that find nothing.

    Under sigmoids, all of such a query's logits are negative. Under a softmax, its last logit wins.
    """
    values = export.sample(logits)
    no_object = (values.argmax(axis=1) == values.shape[1] - 1) & (values[:, -1] > _FAINT_LOGIT)
    empty = (values.max(axis=1) < 0) & ~no_object
    return not export.states_family and bool(empty.mean() > 0.5)


def _match_detr(export: Export) -> Match | None:
    if not (logits := _logits(export)):
        return None
    scoring = ", with a sigmoid for each class" if _uses_sigmoids(export, logits) else ""
    return Match(f"outputs {logits} and {_BOXES}{scoring}", certain=not _is_deformable(export))


def _query_corners(head: HeadBuilder) -> str:
    """With a pixel mask, boxes are fractions of the picture rather than of the whole input."""
    if PIXEL_MASK not in head.export.input_names:
        return head.from_fractions(_BOXES)
    exact = head.exact
    near, far = (exact.reshape(exact.slice(WINDOW, 1, start, start + 2), 0, 1, 2) for start in (0, 2))
    sides = exact.op("Sub", far, near)
    scaled = exact.op("Mul", head.corners(_BOXES, 2), exact.concat([sides, sides], 2))
    return exact.op("Add", scaled, exact.concat([near, near], 2))


def _sigmoid_head(head: HeadBuilder, logits: str) -> Head:
    return head.separate(_query_corners(head), logits, 2, logits=True)._replace(nms=False, multi_label=True)


def _detr_head(head: HeadBuilder) -> Head:
    logits = _logits(head.export)
    assert logits
    if _uses_sigmoids(head.export, logits):
        return _sigmoid_head(head, logits)
    _, queries, columns = head.export.trace.shapes[logits]
    class_count = columns - 1  # The last column means "no object".
    scores = head.exact.slice(head.exact.op("Softmax", logits, axis=2), 2, 0, class_count)
    return head.scored(_query_corners(head), ClassScores(scores, 2, queries), class_count)._replace(nms=False)


def _masked_recipe_changes(export: Export) -> Mapping[str, object]:
    if PIXEL_MASK not in export.input_names:
        return {}
    # The padding is the mean colour, which is zero once normalised.
    return {"resize": "fit", "placement": "top_left", "pad": tuple(map(round, IMAGENET["mean"]))}


def _has_vit_backbone(export: Export) -> bool:
    """Whether the first layer cuts patches. Such models, DEIMv2 from S up, need normalised pixels."""
    picture = {export.picture.name}
    for node in export.model.graph.node:
        if node.op_type in _KEEPING_VALUES and node.input[0] in picture:
            picture.update(node.output)
    first_layers = (node for node in export.nodes("Conv") if node.input[0] in picture)
    return any(min(attribute(node, "strides", [1])) >= _SMALLEST_PATCH for node in first_layers)


def _match_rtdetr(export: Export) -> Match | None:
    if set(_RANKED) <= set(export.outputs) and "orig_target_sizes" in export.input_names:
        backbone = "; a ViT backbone means ImageNet's mean and std" * _has_vit_backbone(export)
        return Match(f"input orig_target_sizes, and outputs labels, boxes and scores{backbone}", certain=True)
    if logits := _logits(export):
        return Match(f"outputs {logits} and {_BOXES}")
    shape = export.shapes[0]
    if export.cut or len(export.outputs) != 1 or len(shape) != 3 or shape[2] <= 4:
        return None
    if yolo.is_ultralytics_rtdetr(export):
        return Match(f"Ultralytics' metadata names RT-DETR, and the output is {list(shape)}", certain=True)
    if yolo.from_ultralytics(export) or not (shape[2] == 6 or _is_deformable(export)):
        return None
    return Match(f"{list(shape)}, which has a row for each query")


def _rtdetr_head(head: HeadBuilder) -> Head:
    export = head.export
    if logits := _logits(export):
        return _sigmoid_head(head, logits)
    if set(_RANKED) <= set(export.outputs):
        scores, classes = (
            head.exact.reshape(name, 0, -1, 1) for name in ("scores", head.exact.cast("labels"))
        )
        return head.ranked(head.candidates("boxes", scores, classes))
    rows, width = export.outputs[0], export.shapes[0][2]
    corners = head.from_fractions(head.part(rows, 2, 0, 4))
    # Older exports give every class's score, which for two classes is also six columns.
    if width == 6 and not (export.sample(rows)[:, 5] % 1).any():
        return head.ranked(head.candidates(corners, head.part(rows, 2, 4, 5), head.part(rows, 2, 5, 6)))
    return head.scored_rows(corners, rows)._replace(nms=False)


def _rtdetr_recipe_changes(export: Export) -> Mapping[str, object]:
    if len(export.outputs) == 1:  # Ultralytics, which resizes with OpenCV
        return {"interpolation": "bilinear"}
    return IMAGENET if _has_vit_backbone(export) else {}


def _match_rfdetr(export: Export) -> Match | None:
    """MMDeploy uses the same output names, so the shapes must fit too."""
    shapes = dict(zip(export.outputs, export.shapes, strict=True))
    boxes, logits = shapes.get(_RFDETR_BOXES, ()), shapes.get(_RFDETR_LOGITS, ())
    if boxes[2:] != (4,) or len(logits) != 3 or logits[1] != boxes[1]:
        return None
    if "keypoints" in shapes:
        raise BoxwrightError("RF-DETR's keypoints cannot be read; --tensors serves the graph as it is")
    return Match(f"outputs {_RFDETR_BOXES} {list(boxes)} and {_RFDETR_LOGITS} {list(logits)}", certain=True)


def _label_count(head: HeadBuilder, columns: int) -> int:
    option = head.options.labels
    if option is None:
        return len(stated_in_metadata(head.export.metadata).labels or ())
    return len(COCO if option.lower() == "coco" else read_labels(Path(option), columns))


def _rfdetr_head(head: HeadBuilder) -> Head:
    export = head.export
    _, queries, columns = export.trace.shapes[_RFDETR_LOGITS]
    # The last column is usually the background, but in COCO's checkpoints it is a class. The labels tell.
    class_count = columns - 1 if 0 < _label_count(head, columns) == columns - 1 else columns
    scores = ClassScores(head.part(_RFDETR_LOGITS, 2, 0, class_count), 2, queries, logits=True)
    boxes = head.scored(head.from_fractions(_RFDETR_BOXES), scores, class_count)
    boxes = boxes._replace(nms=False, multi_label=True)
    if _RFDETR_MASKS not in export.outputs:
        return boxes
    # RF-DETR keeps mask logits above 0, whereas the backend keeps values above 0.5.
    return boxes._replace(mask_planes=head.exact.op("Add", _RFDETR_MASKS, 0.5))


DETR = Family("detr", _match_detr, _detr_head, _STRETCH | IMAGENET, _masked_recipe_changes, size=(800, 800))
RTDETR = Family(
    "rtdetr",
    _match_rtdetr,
    _rtdetr_head,
    _STRETCH,
    _rtdetr_recipe_changes,
    trained_with=(UNIT_RANGE, IMAGENET),
)
RFDETR = Family("rfdetr", _match_rfdetr, _rfdetr_head, {"resize": "stretch", **IMAGENET})
