"""PaddleDetection's YOLOv3, PP-YOLOE and PicoDet, as paddle2onnx writes them."""

from boxwright_tools.building.families import yolo
from boxwright_tools.building.families.export import Export
from boxwright_tools.building.families.family import IMAGENET, UNIT_RANGE, UNSCALED, Family, Match
from boxwright_tools.building.families.head import Head, HeadBuilder

_CAUTION = (
    "There is no infer_cfg.yml beside the file to state its recipe. "
    "PP-YOLOE+ needs --mean 0 --std 255, and YOLOv3, PP-YOLOE and PicoDet ImageNet's values."
)


def _boxes_and_scores(export: Export) -> tuple[str, str] | None:
    """The two outputs of an `exclude_nms` export: [B,A,4] and [B,C,A], in either order."""
    if len(export.outputs) == 2 and all(len(shape) == 3 for shape in export.shapes):
        for boxes, scores in ((0, 1), (1, 0)):
            if export.shapes[boxes][1:] == (export.shapes[scores][2], 4):
                return export.outputs[boxes], export.outputs[scores]
    return None


def _match(export: Export) -> Match | None:
    scaled = "scale_factor" in export.input_names
    origin = "input scale_factor, and " if scaled else ""
    shape = export.shapes[0]
    if not scaled and "image" not in export.input_names:
        return None
    if export.cut and yolo.has_own_nms(export):
        return Match(f"{origin}boxes and scores feed {export.cut.operator}", certain=scaled)
    if _boxes_and_scores(export):
        return Match(f"{origin}separate boxes and scores", certain=scaled)
    if not scaled and len(export.outputs) == 1 and len(shape) == 3 and shape[1] > shape[2] > 4:
        return Match(f"input image, and rows {list(shape)}")
    return None


def _head(head: HeadBuilder) -> Head:
    export = head.export
    if yolo.has_own_nms(export):
        best = head.before_nms()
    elif pair := _boxes_and_scores(export):
        best = head.separate(*pair, class_axis=1)
    else:
        best = head.scored_rows(head.part(export.outputs[0], 2, 0, 4), export.outputs[0])
    return best._replace(multi_label=True)


PADDLE = Family(
    "paddle",
    _match,
    _head,
    {"resize": "stretch", "interpolation": "bicubic", **IMAGENET},
    trained_with=(IMAGENET, UNIT_RANGE, UNSCALED),
    leaves_values_open=lambda _: True,
    caution=_CAUTION,
)
