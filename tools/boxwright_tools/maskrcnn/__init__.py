"""Mask R-CNN, from a torchvision checkpoint or from an ONNX export."""

from boxwright_tools.maskrcnn.checkpoint import prepare_checkpoint
from boxwright_tools.maskrcnn.layouts import recognises
from boxwright_tools.maskrcnn.mask_rules import with_mask_rule
from boxwright_tools.maskrcnn.onnx_export import prepare_onnx

__all__ = ["prepare_checkpoint", "prepare_onnx", "recognises", "with_mask_rule"]
