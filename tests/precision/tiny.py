"""A small convolutional detector with known weak spots, and pictures in which it finds things."""

import json

import cv2
import numpy as np

from boxwright.manifest import CANDIDATES, Detector, Graph, Manifest, Provenance, Recipe, Serving, TensorSpec
from boxwright_tools.repository.prepared_model import Prepared
from tests.support.graphs import COLOURS, parse_graph

SIDE, CELL, CELLS = 64, 8, 64
LAYERS = ("stem", "first", "second", "third", "last")


def cell_detector(
    between="stirred = Identity(mixed)", gain=1.0, outlier=0.0, offset=0.0, device="cpu", **extra
):
    """Reports each cell of an 8x8 grid that is mostly red, green or blue. Nodes bear their results' names.

    `between` computes `stirred` from `mixed`, which is `gain` times its usual size. `outlier` fills an unused
    channel of layer `third`'s input. `offset` moves every box.
    """
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(16, 16)))[0]
    leads = np.zeros((16, 3))
    leads[:3] = np.eye(3) * 1.5 - 0.5
    rows, columns = np.divmod(np.arange(CELLS), SIDE // CELL)
    corners = np.stack([columns, rows, columns + 1, rows + 1]) * CELL + offset
    constants = {
        "stem_weights": np.broadcast_to(leads[:, :, None, None] / CELL**2, (16, 3, CELL, CELL)),
        "first_weights": turn[:, :, None, None] * gain,
        "second_weights": turn.T[:, :, None, None] / gain,
        "second_bias": np.eye(16)[15] * outlier,
        "third_weights": np.diag([1] * 15 + [0])[:, :, None, None],
        "last_weights": np.eye(16)[:, :, None, None] * 6,
        "last_bias": np.full(16, -3),
        "full": 255,
        "nudge": 0.01,
        "corners": corners[None],
        **extra,
    }
    model = parse_graph(
        f"""cells (uint8[batch,{SIDE},{SIDE},3] pixels) => (float[batch,{CELLS},6] candidates) {{
            values = Cast<to=1>(pixels)
            planes = Transpose<perm=[0,3,1,2]>(values)
            image = Div(planes, full)
            stem = Conv<strides=[{CELL},{CELL}]>(image, stem_weights)
            first = Conv(stem, first_weights)
            mixed = Identity(first)
            {between}
            second = Conv(stirred, second_weights, second_bias)
            third = Conv(second, third_weights)
            last = Conv(third, last_weights, last_bias)
            flat = Reshape(last, by_cell)
            logits, shifts, unused = Split<axis=1>(flat, parts)
            best = ReduceMax<axes=[1]>(logits)
            index = ArgMax<axis=1>(logits)
            score = Sigmoid(best)
            class = Cast<to=1>(index)
            nudged = Mul(shifts, nudge)
            boxes = Add(nudged, corners)
            columns = Concat<axis=1>(boxes, score, class)
            candidates = Transpose<perm=[0,2,1]>(columns)
        }}""",
        by_cell=np.array([0, 16, CELLS]),
        parts=np.array([3, 4, 9]),
        **{name: np.array(value, np.float32) for name, value in constants.items()},
    )
    for node in model.graph.node:
        node.name = node.output[0]
    detector = Detector(
        recipe=Recipe(height=SIDE, width=SIDE),
        network=(Graph(file="model.onnx"),),
        outputs=(TensorSpec(CANDIDATES, "float32", (CELLS, 6)),),
        labels=COLOURS,
    )
    provenance = Provenance(source="generated", sha256="", family="test", boxwright_version="0")
    manifest = Manifest(model=detector, serving=Serving(device=device, max_batch=2), provenance=provenance)
    return Prepared(manifest, {"model.onnx": model})


def write_pictures(folder, count=10, brightness=1.0):
    """Pictures with three coloured cells each, and `instances.json` beside them."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    images, annotations = [], []
    for number in range(count):
        picture = np.full((SIDE, SIDE, 3), 20, np.uint8)
        for colour, cell in enumerate(random.choice(CELLS, 3, replace=False).tolist()):
            top, left = (CELL * place for place in divmod(cell, SIDE // CELL))
            picture[top : top + CELL, left : left + CELL, colour] = random.integers(170, 256)
            annotations.append({"image_id": number, "category_id": colour, "bbox": [left, top, CELL, CELL]})
        cv2.imwrite(str(folder / f"{number}.png"), (picture[..., ::-1] * brightness).astype(np.uint8))
        images.append({"id": number, "file_name": f"{number}.png"})
    categories = [{"id": number, "name": name} for number, name in enumerate(COLOURS)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "instances.json").write_text(json.dumps(content))
    return folder
