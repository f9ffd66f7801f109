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
from boxwright.photos import PHOTO_FILES
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.maskrcnn import roi_heads
from boxwright_tools.building.maskrcnn.anchor_check import check_anchors
from boxwright_tools.building.maskrcnn.backbone import STRIDES
from boxwright_tools.building.maskrcnn.conventions import FAMILY, USUAL_RECIPE, labels_with_background
from boxwright_tools.building.maskrcnn.normalisation_check import check_normalisation
from boxwright_tools.building.maskrcnn.proposals import FEATURES, SCORED_ANCHORS, anchors_for, proposal_graph
from boxwright_tools.building.maskrcnn.weights import read_weights
from boxwright_tools.building.source_options import SourceOptions, provenance_of
from boxwright_tools.console import log
from boxwright_tools.datasets.sample_pictures import trial_photos
from boxwright_tools.repository.prepared_model import Prepared

_PROPOSALS, _BOXES, _MASKS = (Graph(file=f"{name}.onnx") for name in ("proposals", "boxes", "masks"))
_BOX_POOLING = RoiAlign(
    features=FEATURES,
    strides=STRIDES,
    boxes=roi_heads.PROPOSALS,
    output=roi_heads.BOX_FEATURES,
    size=roi_heads.BOX_POOL,
)
_NETWORK = (
    _PROPOSALS,
    Select(
        candidates=SCORED_ANCHORS,
        output=roi_heads.PROPOSALS,
        count=roi_heads.PROPOSAL_COUNT,
        score_threshold=0.0,
        iou_threshold=0.7,
    ),
    _BOX_POOLING,
    _BOXES,
    Select(candidates=roi_heads.SCORED_BOXES, output=roi_heads.DETECTIONS, count=roi_heads.DETECTION_COUNT),
    RoiAlign(
        features=FEATURES,
        strides=STRIDES,
        boxes=roi_heads.DETECTIONS,
        output=roi_heads.MASK_FEATURES,
        size=roi_heads.MASK_POOL,
    ),
    _MASKS,
)
_OUTPUTS = (
    TensorSpec(CANDIDATES, "float32", (roi_heads.DETECTION_COUNT, 6)),
    TensorSpec(MASK_PLANES, "float32", (roi_heads.DETECTION_COUNT, roi_heads.MASK_SIDE, roi_heads.MASK_SIDE)),
)


def prepare_checkpoint(path: Path, options: SourceOptions) -> Prepared:
    height, width = options.size or (USUAL_RECIPE.height, USUAL_RECIPE.width)
    if height % STRIDES[-1] or width % STRIDES[-1]:
        raise BoxwrightError(f"Mask R-CNN needs a --size in multiples of {STRIDES[-1]}, not {height}x{width}")
    recipe = options.override(replace(USUAL_RECIPE, height=height, width=width))
    provenance = provenance_of(path, FAMILY)
    weights = read_weights(path, provenance.sha256)
    labels = labels_with_background(options.labels, None, roi_heads.class_count(weights))
    anchors = anchors_for(weights, options.anchor_sizes, options.anchor_ratios)
    graphs = {
        _PROPOSALS.file: proposal_graph(weights, recipe, anchors),
        _BOXES.file: roi_heads.box_graph(weights),
        _MASKS.file: roi_heads.mask_graph(weights),
    }
    weights.require_all_used()
    if not options.skip_checks:
        stated = bool(options.anchor_sizes or options.anchor_ratios)
        stages = graphs[_PROPOSALS.file], roi_heads.refinement_graph(weights)
        photos = trial_photos(options.trial_images, options.value_range)
        if {"mean", "std"}.isdisjoint(options.recipe):
            check_normalisation(weights, recipe, photos[: len(PHOTO_FILES)])
        log.print(check_anchors(anchors, stated, stages, _BOX_POOLING, recipe, photos))
    detector = Detector(
        recipe=recipe, network=_NETWORK, outputs=_OUTPUTS, labels=labels, nms=False, masks="padded_box"
    )
    return Prepared(Manifest(model=detector, provenance=provenance), graphs, checked=not options.skip_checks)
