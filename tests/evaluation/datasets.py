"""Small YOLO datasets of coloured rectangles."""

import json

import numpy as np

from tests.clients.scenes import encoded
from tests.support.graphs import COLOURS, blob_picture

SIDE = 128


def box_line(class_id, box, size=(SIDE, SIDE)):
    near, far = np.reshape(box, (2, 2)) / size
    return " ".join(map(str, [class_id, *(near + far) / 2, *(far - near)]))


def write_yolo(folder, scenes, names=COLOURS, extra=""):
    """Each scene is a picture's blobs, or its file, and its label lines."""
    for kind in ("images", "labels"):
        (folder / kind / "val").mkdir(parents=True, exist_ok=True)
    for number, (blobs, lines) in enumerate(scenes):
        file = blobs if isinstance(blobs, bytes) else encoded(blob_picture(SIDE, SIDE, *blobs))
        (folder / "images" / "val" / f"{number}.png").write_bytes(file)
        (folder / "labels" / "val" / f"{number}.txt").write_text("\n".join(lines))
    text = f"val: images/val\nnames: {json.dumps(names, ensure_ascii=False)}\n{extra}"
    (folder / "data.yaml").write_text(text, encoding="utf-8")


def report_of(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)
