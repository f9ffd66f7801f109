"""Paddle inference folders."""

from boxwright_tools.paddle.to_onnx import convert_folder, is_inference_folder

__all__ = ["convert_folder", "is_inference_folder"]
