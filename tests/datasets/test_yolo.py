from pathlib import Path

import numpy as np
import pytest

from boxwright_client.errors import BoxwrightError
from boxwright_tools.datasets.yolo.dataset import in_pixels, open_yolo

BOX = "1 0.5 0.25 0.2 0.1\n"
NAMES = "names: [cat, 狗]\n"
PLAIN = {"data.yaml": f"val: images/val\n{NAMES}", "images/val/a.1.jpg": "", "labels/val/a.1.txt": BOX}
ROBOFLOW = {"valid/images/a.1.jpg": "", "valid/labels/a.1.txt": BOX}
EXPECTED = [("a.1.jpg", "狗", [80, 20, 40, 10])]


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Writes `PLAIN` with some files changed, or left out by None. Pictures are 200 wide and 100 high."""
    monkeypatch.chdir(tmp_path)

    def run(changes, **options):
        for name, content in (PLAIN | changes).items():
            if content is not None:
                path = tmp_path / "pets" / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content if isinstance(content, bytes) else content.encode())
        dataset = open_yolo(Path("pets/data.yaml"), **options)
        return in_pixels(dataset.annotations, {image.id: (100, 200) for image in dataset.annotations.images})

    return run


def objects(annotations):
    return [
        (
            annotations.images[each.image_id].path.name,
            annotations.categories[each.category_id].name,
            np.round(each.bbox, 6).tolist(),
        )
        for each in annotations.annotations
    ]


def config(text):
    return {"data.yaml": text + "\n" + NAMES}


def labels(text, extra=""):
    return {"labels/val/a.1.txt": text, "data.yaml": PLAIN["data.yaml"] + extra}


LAYOUTS = {
    "ultralytics": config(
        "path: pets # root\ntrain: gone\nval: images/val\ntest: # none\ndownload: |\n  1/0"
    ),
    "ultralytics' older path": config("path: ../datasets/pets\nval: images/val"),
    "roboflow": config("val: ../valid/images\nnc: 2\nroboflow:\n  version: 3") | ROBOFLOW,
    "roboflow's package": config("val: pets-3/valid/images") | ROBOFLOW,
    "colab": config("path: /content/pets-3\nvalid: /content/pets-3/valid/images") | ROBOFLOW,
    "windows": config("path: C:\\data\\pets 2\nval: images\\val"),
    "cvat": config("Validation: V.txt\npath: .") | {"V.txt": "data/images/val/a.1.jpg\n"},
    "a list file": config("val: val.txt") | {"val.txt": "\ufeff./images/val/a.1.jpg \r\n\r\n"},
    "a list from elsewhere": config("val: val.txt") | {"val.txt": "D:\\pets\\images\\val\\a.1.jpg"},
    "a list that repeats": config("val:\n- images/val/a.1.jpg\n- images/val"),
    "labels beside": {"labels/val/a.1.txt": None, "images/val/a.1.txt": BOX},
    "a map out of order": {"data.yaml": "val: images/val\nnames:\n  1: 狗\n  0: no\n"},
    "notepad": {"data.yaml": "\ufeffval:\timages/val\t\r\n\r\nnames:\r\n\t0: cat\r\n\t1: 狗\r\n"},
    "typed labels": labels("\ufeff\r\n 1.0\t.5  2.5e-1\u00a00.2 0.1 \r\n\r\n"),
    "a repeated line": labels(BOX + BOX),
    "a track id": labels("1 0.5 0.25 0.2 0.1 7"),
    "a polygon": labels("1 0.4 0.2 0.6 0.2 0.6 0.3"),
    "keypoints": labels("1 0.5 0.25 0.2 0.1 0.45 0.22 0.55 0.28", "kpt_shape: [2, 2]"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_way_of_writing_it_gives_the_same_objects(read, layout):
    assert objects(read(LAYOUTS[layout])) == EXPECTED


def test_a_split_is_chosen_and_never_replaced_by_another(read):
    files = config("Train: images/val")
    assert objects(read(files, split="train")) == EXPECTED
    with pytest.raises(BoxwrightError, match="no split called 'val'; choose one of Train with --split"):
        read(files)


def test_a_picture_with_no_label_file_is_background_and_a_stray_file_is_named(read, capsys):
    annotations = read({"images/val/b.png": "", "labels/val/c.txt": BOX, "labels/val/classes.txt": "cat"})
    assert (len(annotations.images), objects(annotations)) == (2, EXPECTED)
    notes = capsys.readouterr().err
    assert "1 have no label file" in notes and "1 label files are left out" in notes and "c.txt" in notes


def test_boxes_and_polygons_mix_and_a_polygon_has_its_own_area(read):
    box, triangle = read(labels(BOX + "0 0 0 0.5 0 0 1")).annotations
    assert box.segmentation is None
    assert (triangle.segmentation, triangle.area) == ([[0, 0, 100, 0, 0, 100]], 5000)


@pytest.mark.parametrize(
    ("points", "columns"), [("0.5 0.25 1 9 9 0", 3), ("0.5 0.25 -1 -1", 2), ("0.5 0.25 0 0", 2)]
)
def test_a_missing_keypoint_is_unlabelled(read, points, columns):
    (instance,) = read(labels(f"{BOX.strip()} {points}", f"kpt_shape: [2, {columns}]")).annotations
    assert (instance.keypoints, instance.segmentation) == ([100, 25, 1, 0, 0, 0], None)


def test_keypoints_without_their_shape_are_not_taken_for_a_polygon(read):
    line = "1 0.7 0.6 0.2 0.2 0.65 0.55 0.75 0.55 0.65 0.65 0.75 0.65"
    with pytest.raises(BoxwrightError, match="line 1: this could be a polygon, or a box and its keypoints"):
        read(labels(line))
    assert len(read(labels(line, "task: segment")).annotations[0].segmentation[0]) == 12
    square = "1 0.4 0.2 0.6 0.2 0.6 0.3 0.4 0.3"
    assert objects(read(labels(square))) == EXPECTED
    with pytest.raises(BoxwrightError, match="kpt_shape"):
        read(labels(square), for_pose=True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 0,5 0,25 0,2 0,1", "'0,5' is not a number; .* decimals with a point"),
        ("cat 0.5 0.25 0.2 0.1", "'cat' is not a number"),
        ("1 0.5 nan 0.2 0.1", "'nan' is not a number"),
        ("2 0.5 0.25 0.2 0.1", "it starts with 2, but .* names classes 0 to 1"),
        ("-1 0.5 0.25 0.2 0.1", "it starts with -1"),
        ("0.5 0.5 0.25 0.2 0.1", "it starts with 0.5"),
        ("1 100 25 40 10", "100 is not a fraction"),
        ("1 0.5 0.25 -0.2 0.1", "its box has a width of -0.2"),
        ("1 0.5 0.25", "it has 3 numbers"),
        ("1 0.5 0.25 0.2 0.1 0.87", "it has a sixth number, 0.87"),
        ("1 0.5 0.25 0.2 0.1 0.5 0.25 2", "it has 8 numbers.*kpt_shape"),
        ("1 0.5 0.25 0.2 0.1 0.5 0.25 2 0.5 0.25 2", "2 is not a fraction.*kpt_shape"),
    ],
)
def test_a_bad_line_is_named_with_its_file(read, line, cause):
    with pytest.raises(BoxwrightError, match=rf"labels/val/a\.1\.txt, line 3: {cause}"):
        read(labels(f"{BOX}\r\n{line}"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"data.yaml": "val: images/val\nnc: 2"}, "it needs 'names'"),
        ({"data.yaml": "val: images/val\nnames:\n  0:cat\n  1:dog"}, "it needs 'names'"),
        ({"data.yaml": "val: images/val\nnames:\n  1: cat\n  2: dog"}, "names no class 0"),
        ({"data.yaml": "val: images/val\nnames:\n  0: cat\n  1: dog\n  1: cow"}, "gives '1' twice"),
        ({"data.yaml": "val: images/val\nnames:\n  - cat\n\t- dog"}, "line 4"),
        ({"data.yaml": "classes = 2"}, "as a YOLO dataset's data.yaml"),
        (config("val: images/val\nnc: 3"), "nc is 3, but it has 2 names"),
        (config("val: images/val\nkpt_shape: [17, 4]"), "kpt_shape"),
        (config("val: ../valid/images"), "cannot find ../valid/images"),
        (config("val: ../valid/images") | ROBOFLOW | {"../valid/images/b.jpg": ""}, "as Roboflow means it"),
        (config("val: v.txt") | {"v.txt": "images/val/a.1.jpg\nimages/val/b.jpg"}, "1 of the 2 .* missing"),
        (config("val: v.txt") | {"v.txt": "\n"}, "val lists no images"),
        ({"labels/val/a.1.txt": None}, "none of the 1 images of val has a label file"),
        (labels(BOX.encode("utf-16")), r"a\.1\.txt is not UTF-8"),
        (labels(BOX.strip() + " 0.5 0.5", "kpt_shape: [1, 3]"), r"kpt_shape \[1, 3\] a line has 8"),
        (labels(BOX.strip() + " 0.5 0.5 3", "kpt_shape: [1, 3]"), "visibility is 3"),
        (labels("1 0.7 0.7 0.9 0.9"), "line 1: .* every box would fit as two corners"),
    ],
)
def test_a_dataset_that_cannot_be_read_says_why(read, changes, cause):
    with pytest.raises(BoxwrightError, match=cause):
        read(changes)


@pytest.mark.parametrize(
    ("changes", "note"),
    [
        (labels("1 0.9 0.7 0.6 0.9"), "not two corners"),
        (LAYOUTS["a track id"], "CVAT's track id"),
        (LAYOUTS["a repeated line"], "1 lines repeat"),
        (LAYOUTS["colab"], "there is no /content/pets-3/valid/images"),
        (LAYOUTS["a list from elsewhere"], "1 images are not where it says"),
    ],
)
def test_what_was_assumed_is_said(read, changes, note, capsys):
    read(changes)
    assert note in capsys.readouterr().err
