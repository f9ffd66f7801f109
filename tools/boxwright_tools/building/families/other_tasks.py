"""Recognises models of other tasks, so that the error for one can say what it is."""

import re
from collections.abc import Sequence

import onnx

from boxwright_tools.building.families.export import Export
from boxwright_tools.building.graphs.onnx_file import metadata_of
from boxwright_tools.building.graphs.outputs import last_operators
from boxwright_tools.building.graphs.shape_trace import GraphRunError
from boxwright_tools.building.graphs.surgery import INDEX_TYPES, declared_shape, fed_inputs

OPEN_VOCABULARY = "an open-vocabulary detector, which takes text prompts"
DEPTH = "a depth estimation model"
SEMANTIC = "a semantic segmentation model"
MASK_SETS = "a panoptic or universal segmentation model, which gives masks without boxes"
PROMPTED_MASKS = "a promptable segmentation model, such as SAM"
IMAGE_TEXT = "a model of pictures and text, such as CLIP"
IMAGE_TO_IMAGE = "an image-to-image model"
LANGUAGE = "a language model"
AUDIO = "an audio model"
_FEATURES = "a feature extractor, whose embeddings need --family embedding"
_ONE_VALUE = "a depth estimation or foreground segmentation model, which gives one value for each pixel"

_TEXT = "input_ids|te?xt|prompt|token"
# Patterns on the names of the inputs and of the outputs. The first pair that fits decides.
_BY_NAMES = (
    (_TEXT, "box", OPEN_VOCABULARY),
    ("txt_feats|text_feat", "", OPEN_VOCABULARY),
    ("point_coords|input_points", "", PROMPTED_MASKS),
    (f"(?=.*({_TEXT})).*(pixel|image)", "", IMAGE_TEXT),
    ("input_ids", "", LANGUAGE),
    ("input_features|input_values", "", AUDIO),
    ("", "masks_queries_logits", MASK_SETS),
    ("", r"\A(?!.*box).*(depth|disparity)", DEPTH),
    ("", r"\A(?!.*(box|logits)).*(last_hidden_state|embed)", _FEATURES),
)
_BY_METADATA = {"depth": DEPTH, "semantic": SEMANTIC}
# An output with a stride up to this is a map of pixels. A detector's only raw map would be coarser.
_COARSEST_STRIDE = 8
_MAP_ENDS = {"ArgMax", "Conv", "ConvTranspose", "Relu", "Resize", "Sigmoid", "Softmax"}


def other_task(model: onnx.ModelProto, export: Export | None) -> str | None:
    """What `model` is, or None if that is unclear. `export` is None if it does not take one picture."""
    graph = model.graph
    if task := _BY_METADATA.get(metadata_of(model).get("task", "")):
        return task
    inputs = " ".join(value.name for value in fed_inputs(model)).lower()
    outputs = " ".join(value.name for value in graph.output).lower()
    for in_inputs, in_outputs, task in _BY_NAMES:
        if re.search(in_inputs, inputs) and re.search(in_outputs, outputs):
            return task
    if export is None or export.cut:
        return None
    try:
        maps = [_map_channels(shape, export.size) for shape in export.shapes]
    except GraphRunError:  # as a transformer does at a size that is not a whole number of patches
        maps = [_declared_channels(declared_shape(value)) for value in graph.output]
        # A detector may leave its rows and columns open too, but it ends in arithmetic.
        if not last_operators(model) <= _MAP_ENDS:
            return None
    if len(set(maps)) != 1 or not maps[0]:
        return None
    gives_class_ids = graph.output[0].type.tensor_type.elem_type in INDEX_TYPES
    if maps[0] == 1 and not gives_class_ids:
        return _ONE_VALUE
    return f"{SEMANTIC} or {IMAGE_TO_IMAGE}" if maps[0] == 3 else SEMANTIC


def _map_channels(shape: Sequence[int], size: tuple[int, int]) -> int:
    """The channels of an output that is a map of the picture's pixels, or 0 for any other output."""
    if len(shape) == 3:
        return _map_channels((*shape, 1), size) if min(shape[1:]) >= min(size) // 4 else 0
    if len(shape) != 4:
        return 0
    for channels, *sides in (shape[1:], (shape[3], *shape[1:3])):
        down, across = (whole / max(side, 1) for whole, side in zip(size, sides, strict=True))
        if down <= _COARSEST_STRIDE and abs(down / across - 1) < 0.05:
            return channels
    return 0


def _declared_channels(shape: Sequence[int]) -> int:
    """As `_map_channels`, from a declared shape with open height and width. -1 if the channels are open."""
    if len(shape) not in (3, 4) or tuple(shape[-2:]) != (-1, -1):
        return 0
    return shape[1] if len(shape) == 4 else 1
