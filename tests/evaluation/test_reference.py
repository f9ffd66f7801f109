"""Our pairing and AP against pycocotools, on scenes with ties, crowds and objects at the edge of a size."""

import copy

import msgspec
import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval, Params

from boxwright_client import Detections, Masks, rle
from boxwright_tools.datasets.coco import Annotations
from boxwright_tools.evaluation import pairing
from boxwright_tools.evaluation.average_precision import compare_all

SIDE, POINTS, MOST = 160, 17, 12
CATEGORY_IDS = {0: 7, 1: 3, 2: 50}
KINDS = {"box": "bbox", "mask": "segm", "keypoints": "keypoints"}


def boxes_on_a_grid(random, count):
    return np.hstack(
        [8 * random.integers(0, 3, (count, 2)), random.choice([24, 32, 40, 96, 112], (count, 2))]
    )


def points_in(random, box):
    return box[:2] + box[2:] * (np.linspace(0, 1, POINTS)[:, None] + random.normal(0, 0.04, (POINTS, 2)))


def filled(box):
    return rle.encode_cropped(np.ones(box[:1:-1], bool), *box[:2], SIDE, SIDE)


def annotated(random, image, box):
    (x, y, width, height), is_crowd = box.tolist(), random.random() < 0.15
    is_labelled = random.random(POINTS) < random.choice([0, 0.5, 1])
    polygons = [[x, y, x + width, y, x + width, y + height], [x, y, x, y + height, x + width, y + height]]
    runs = {"size": [SIDE, SIDE], "counts": rle.string_to_counts(filled(box)).tolist()}
    return {
        "image_id": image,
        "category_id": int(random.choice([7, 7, 3, 9])),
        "bbox": [x, y, width, height],
        "area": width * height,
        "iscrowd": int(is_crowd),
        "segmentation": runs if is_crowd else polygons[: random.integers(1, 3)],
        "keypoints": np.c_[points_in(random, box), is_labelled].ravel().tolist(),
        "num_keypoints": int(is_labelled.sum()),
    }


def detected(random, count):
    boxes = boxes_on_a_grid(random, count)
    points = [np.c_[points_in(random, box), np.ones(POINTS)] for box in boxes]
    return Detections(
        np.float32(np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])),
        np.float32(random.integers(1, 8, count) / 8),
        np.int32(random.choice([0, 0, 0, 1, 2, 3], count)),
        [""] * count,
        (SIDE, SIDE),
        Masks(map(filled, boxes), (SIDE, SIDE)),
        keypoints=np.float32(points).reshape(count, POINTS, 3),
    )


def reference(dataset, found, kind):
    truth = COCO()
    truth.dataset = copy.deepcopy(dataset)
    truth.createIndex()
    wanted = ("image_id", "category_id", "score", {"mask": "segmentation"}.get(kind, KINDS[kind]))
    rows = [row for image, each in found.items() for row in each.to_coco(image, CATEGORY_IDS)]
    judge = COCOeval(truth, truth.loadRes([{key: row[key] for key in wanted} for row in rows]), KINDS[kind])
    judge.params.maxDets, judge.params.areaRng = [MOST], Params("bbox").areaRng
    judge.evaluate()
    judge.accumulate()
    return judge


@pytest.mark.parametrize("seed", range(4))
def test_every_figure_is_that_of_pycocotools(seed, monkeypatch):
    monkeypatch.setattr(pairing, "_PAIRS_AT_ONCE", 50)
    random, images = np.random.default_rng(seed), [5, 2, 11, 3, 8, 1]
    instances = [
        annotated(random, image, box) for image in images for box in boxes_on_a_grid(random, 2 * (image - 1))
    ]
    dataset = {
        "info": {},
        "images": [{"id": image, "file_name": "", "height": SIDE, "width": SIDE} for image in images],
        "categories": [{"id": id_, "name": str(id_)} for id_ in (7, 3, 50, 9)],
        "annotations": [each | {"id": number} for number, each in enumerate(instances, 1)],
    }
    found = {image: detected(random, 0 if image == 3 else 40) for image in images}
    ours = compare_all(msgspec.convert(dataset, Annotations), found, CATEGORY_IDS, MOST)
    for kind in KINDS:
        judge = reference(dataset, found, kind)
        precision = judge.eval["precision"][..., 0]
        assert 0 < ours[kind].overall.ap < 1
        assert list(ours[kind].by_category) == [3, 7, 9]
        for place, (id_, scores) in enumerate(ours[kind].by_category.items()):
            own = precision[:, :, place]
            wanted = [own[..., 0], own[0, :, 0], own[5, :, 0], own[..., 1], own[..., 2], own[..., 3]]
            assert [-1 if each is None else each for each in scores] == pytest.approx(
                [each.mean() for each in wanted], abs=1e-12
            )
            assert ours[kind].curves[id_] == pytest.approx(own[0, :, 0], abs=1e-12)
        paired = [
            (each["category_id"], score, bool(partner))
            for each in judge.evalImgs
            if each and each["aRng"] == judge.params.areaRng[0]
            for score, partner, is_ignored in zip(
                each["dtScores"], each["dtMatches"][0], each["dtIgnore"][0], strict=True
            )
            if not is_ignored
        ]
        finds, objects = ours[kind].finds, ours[kind].objects
        assert sorted(zip(finds.category_ids, finds.scores, finds.is_paired, strict=True)) == sorted(paired)
        assert sorted(objects.scores[objects.is_paired]) == sorted(finds.scores[finds.is_paired])
