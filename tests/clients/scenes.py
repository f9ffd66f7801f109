"""Pictures that say which one they are, so that a swapped or lost answer shows."""

import io

import numpy as np
import tifffile
from PIL import Image

from boxwright_client import Detections
from boxwright_tools.server.supervisor import free_ports
from tests.support.graphs import blob_picture

RED, GREEN, BLUE = (204, 0, 0), (0, 153, 0), (0, 0, 255)


def numbered_box(number):
    left, top = number % 100, number // 100 % 100
    return [left, top, left + 20, top + 16]


def numbered_frame(number):
    return blob_picture(128, 128, (numbered_box(number), RED))


def encoded(pixels, format="PNG", **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, format, **options)
    return buffer.getvalue()


def tiff(values, **options):
    """Of [H,W] or [H,W,bands], in any type. The options are tifffile's."""
    usual = {"photometric": "rgb", "planarconfig": "contig"} if values.ndim == 3 else {}
    buffer = io.BytesIO()
    planes = options.get("planarconfig") == "separate"
    tifffile.imwrite(buffer, np.moveaxis(values, 2, 0) if planes else values, **usual | options)
    return buffer.getvalue()


def numbered_file(number):
    return encoded(numbered_frame(number))


def free_port():
    return free_ports(1)[0]


def objects(centres, scores=0.9, classes=0, size=(40, 80), **further):
    centres = np.float32(centres).reshape(-1, 2)
    class_ids = np.broadcast_to(np.int32(classes), len(centres))
    boxes = np.concatenate([centres - np.float32(size) / 2, centres + np.float32(size) / 2], axis=1)
    scores = np.broadcast_to(np.float32(scores), len(centres))
    return Detections(boxes, scores, class_ids, [f"c{each}" for each in class_ids], (1080, 1920), **further)
