"""YOLO datasets, as Ultralytics, Roboflow and CVAT write them."""
