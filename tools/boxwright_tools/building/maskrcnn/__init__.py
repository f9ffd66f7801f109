"""Mask R-CNN, from a torchvision checkpoint or from an ONNX export."""

from boxwright_tools.building.maskrcnn.checkpoint import prepare_checkpoint
from boxwright_tools.building.maskrcnn.conventions import FAMILY, recognises, with_mask_rule
from boxwright_tools.building.maskrcnn.onnx_export import prepare_onnx

__all__ = ["FAMILY", "prepare_checkpoint", "prepare_onnx", "recognises", "with_mask_rule"]
