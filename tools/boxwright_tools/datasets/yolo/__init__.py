"""YOLO datasets, as Ultralytics, Roboflow and CVAT write them."""

from boxwright_tools.datasets.yolo.dataset import in_pixels, open_yolo

__all__ = ["in_pixels", "open_yolo"]
