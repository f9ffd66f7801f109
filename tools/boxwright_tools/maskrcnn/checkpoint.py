"""A torchvision checkpoint as three static graphs, with the backend's NMS and RoIAlign between them."""

from pathlib import Path

from msgspec.structs import replace

from boxwright.manifest import (
    CANDIDATES,
    MASK_PLANES,
    Detector,
    Graph,
    Manifest,
    RoiAlign,
    Select,
    TensorSpec,
)
from boxwright_client.errors import BoxwrightError
from boxwright_tools.maskrcnn import heads
from boxwright_tools.maskrcnn.backbone import STRIDES
from boxwright_tools.maskrcnn.class_names import labels_with_background
from boxwright_tools.maskrcnn.layouts import FAMILY, IMAGENET
from boxwright_tools.maskrcnn.proposals import FEATURES, SCORED_ANCHORS, proposal_graph
from boxwright_tools.maskrcnn.weights import read_weights
from boxwright_tools.prepared import Prepared
from boxwright_tools.source_options import SourceOptions, provenance_of

_PROPOSALS, _BOXES, _MASKS = (Graph(file=f"{name}.onnx") for name in ("proposals", "boxes", "masks"))
_NETWORK = (
    _PROPOSALS,
    Select(
        candidates=SCORED_ANCHORS,
        output=heads.PROPOSALS,
        count=heads.PROPOSAL_COUNT,
        score_threshold=0.0,
        iou_threshold=0.7,
    ),
    RoiAlign(
        features=FEATURES,
        strides=STRIDES,
        boxes=heads.PROPOSALS,
        output=heads.BOX_FEATURES,
        size=heads.BOX_POOL,
    ),
    _BOXES,
    Select(candidates=heads.SCORED_BOXES, output=heads.DETECTIONS, count=heads.DETECTION_COUNT),
    RoiAlign(
        features=FEATURES,
        strides=STRIDES,
        boxes=heads.DETECTIONS,
        output=heads.MASK_FEATURES,
        size=heads.MASK_POOL,
    ),
    _MASKS,
)
_OUTPUTS = (
    TensorSpec(CANDIDATES, "float32", (heads.DETECTION_COUNT, 6)),
    TensorSpec(MASK_PLANES, "float32", (heads.DETECTION_COUNT, heads.MASK_SIDE, heads.MASK_SIDE)),
)


def prepare_checkpoint(path: Path, options: SourceOptions) -> Prepared:
    height, width = options.size or (IMAGENET.height, IMAGENET.width)
    if height % STRIDES[-1] or width % STRIDES[-1]:
        raise BoxwrightError(f"Mask R-CNN needs a --size in multiples of {STRIDES[-1]}, not {height}x{width}")
    recipe = options.override(replace(IMAGENET, height=height, width=width))
    provenance = provenance_of(path, FAMILY)
    weights = read_weights(path, provenance.sha256)
    labels = labels_with_background(options.labels, None, heads.class_count(weights))
    graphs = {
        _PROPOSALS.file: proposal_graph(weights, recipe),
        _BOXES.file: heads.box_graph(weights),
        _MASKS.file: heads.mask_graph(weights),
    }
    weights.require_all_used()
    detector = Detector(
        recipe=recipe, network=_NETWORK, outputs=_OUTPUTS, labels=labels, nms=False, masks="padded_box"
    )
    return Prepared(Manifest(model=detector, provenance=provenance), graphs)
