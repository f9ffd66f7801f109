"""RF-DETR's own export: `dets`, logits in `labels`, and a segmenter's `masks`."""

from pathlib import Path

from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.families.export import Export
from boxwright_tools.building.families.export_metadata import stated_in_metadata
from boxwright_tools.building.families.family import IMAGENET, Family, Match
from boxwright_tools.building.families.head import ClassScores, Head, HeadBuilder
from boxwright_tools.datasets.label_files import COCO, read_labels

_BOXES, _LOGITS, _MASKS = "dets", "labels", "masks"


def _match(export: Export) -> Match | None:
    """MMDeploy uses the same names, for rows of five and their class ids."""
    shapes = dict(zip(export.outputs, export.shapes, strict=True))
    boxes, logits = shapes.get(_BOXES, ()), shapes.get(_LOGITS, ())
    if boxes[2:] != (4,) or len(logits) != 3 or logits[1] != boxes[1]:
        return None
    if "keypoints" in shapes:
        raise BoxwrightError("RF-DETR's keypoints cannot be read; --tensors serves the graph as it is")
    return Match(f"outputs {_BOXES} {list(boxes)} and {_LOGITS} {list(logits)}", certain=True)


def _label_count(head: HeadBuilder, columns: int) -> int:
    option = head.options.labels
    if option is None:
        return len(stated_in_metadata(head.export.metadata).labels or ())
    return len(COCO if option.lower() == "coco" else read_labels(Path(option), columns))


def _head(head: HeadBuilder) -> Head:
    export = head.export
    _, queries, columns = export.trace.shapes[_LOGITS]
    # The last column is usually the background, but in COCO's checkpoints it is a class. The labels tell.
    class_count = columns - 1 if 0 < _label_count(head, columns) == columns - 1 else columns
    scores = ClassScores(head.part(_LOGITS, 2, 0, class_count), 2, queries, logits=True)
    boxes = head.scored(head.from_fractions(_BOXES), scores, class_count)._replace(
        nms=False, multi_label=True
    )
    if _MASKS not in export.outputs:
        return boxes
    # RF-DETR enlarges the logits and keeps those above 0. Planes are kept above 0.5.
    return boxes._replace(mask_planes=head.exact.op("Add", _MASKS, 0.5))


RFDETR = Family("rfdetr", _match, _head, {"resize": "stretch", **IMAGENET})
