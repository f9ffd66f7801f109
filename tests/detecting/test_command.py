import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.clients.scenes import BLUE, RED, free_port, numbered_box, numbered_file, numbered_frame
from tests.detecting.files import lines, write_pictures
from tests.support.graphs import blob_picture

EXAMPLES = Path(__file__).parents[2] / "clients" / "examples"


def test_json_has_the_promised_fields(boxwright, tmp_path):
    write_pictures(tmp_path, "a.png")
    found = {"box": numbered_box(0), "score": pytest.approx(0.8), "class_id": 0, "label": "red"}
    result = boxwright("detect", "blobs", "a.png", "--json")
    assert (result.returncode, result.stderr) == (0, "")
    assert lines(result.stdout) == [{"source": "a.png", "width": 128, "height": 128, "detections": [found]}]
    (segmented,) = lines(boxwright("detect", "seg", "a.png", "--json").stdout)[0]["detections"]
    assert segmented["mask"]["size"] == [128, 128]
    assert boxwright("detect", "blobs", "a.png", "--score", "0.9").stdout == "a.png: nothing found\n"


def test_files_folders_and_globs_come_in_order(boxwright, tmp_path):
    write_pictures(
        tmp_path, "[b] 街.PNG", "in/a.png", "in/sub/a.png", "in/._a.png", "in/notes.txt", "g/1.png", "g/2.txt"
    )
    result = boxwright("detect", "blobs", "[b] 街.PNG", "in", "g/*")
    assert result.stdout.splitlines() == [
        f"{n}: 1 red" for n in ("[b] 街.PNG", "in/a.png", "in/sub/a.png", "g/1.png")
    ]
    assert result.returncode == 0


def test_bad_files_are_reported_and_the_rest_go_on(boxwright, tmp_path):
    write_pictures(tmp_path, "a.png", "z.png")
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "text.mp4").write_text("not a video")
    result = boxwright("detect", "blobs", "a.png", "empty.jpg", "gone.jpg", "text.mp4", "z.png", "-o", "out")
    assert result.returncode == 1
    assert result.stdout == "a.png: 1 red\nz.png: 1 red\n"
    reported = [line.split(": ")[1] for line in result.stderr.splitlines() if line.startswith("error")]
    assert sorted(reported) == ["empty.jpg", "gone.jpg", "text.mp4"]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a.png", "z.png"]


def test_annotated_pictures_of_equal_names_do_not_collide(boxwright, tmp_path):
    write_pictures(tmp_path, "in/x/a.png", "in/y/a.png")
    assert boxwright("detect", "seg", "in", "-o", "out").returncode == 0
    for number, name in enumerate(["x/a.png", "y/a.png"]):
        changed = (np.asarray(Image.open(tmp_path / "out" / name)) != numbered_frame(number)).any(axis=2)
        assert changed[15, number : number + 20].all() and not changed[40:].any()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["a.png", "-o", "a.png"], "overwrite"),
        ([".", "-o", "."], "overwrite"),
        (["a.png", "b.png", "-o", "out.jpg"], "name a folder"),
        (["a.png", "-o", "out.mp4"], "cannot be saved"),
        (["a.png", "-o", "out.txt"], "is not a picture"),
        (["a.png", "--score", "nan"], "score"),
        (["a.png", "--track"], "for video"),
        (["a.png", "--tls-cert", "a.png"], "its key"),
    ],
)
def test_wrong_usage_exits_2_and_changes_nothing(boxwright, tmp_path, words, cause):
    write_pictures(tmp_path, "a.png", "b.png")
    result = boxwright("detect", "blobs", *words)
    assert result.returncode == 2
    assert cause in " ".join(result.stderr.replace("│", " ").split())
    assert [path.read_bytes() for path in sorted(tmp_path.iterdir())] == [numbered_file(0), numbered_file(1)]


def test_a_wrong_name_or_address_gets_one_line_and_keeps_earlier_results(boxwright, tmp_path):
    write_pictures(tmp_path, "a.png")
    (tmp_path / "out.json").write_text("earlier")
    words = ["a.png", "-o", "out.json", "--timeout", "1"]
    unknown = boxwright("detect", "yolo", *words)
    unreachable = boxwright("detect", "blobs", *words, "--url", f"127.0.0.1:{free_port()}")
    for result, advice in ((unknown, "boxwright build"), (unreachable, "boxwright serve")):
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
        assert advice in result.stderr
    assert (tmp_path / "out.json").read_text() == "earlier"


def test_json_lines_and_coco_results_files(boxwright, tmp_path):
    write_pictures(tmp_path, "in/a.png", "in/b.png")
    printed = boxwright("detect", "blobs", "in", "--json", "-o", "out.jsonl").stdout
    assert (tmp_path / "out.jsonl").read_text() == printed
    boxwright("detect", "blobs", "in", "-o", "plain.json")
    rows = json.loads((tmp_path / "plain.json").read_text())
    assert [(row["image_id"], row["category_id"], row["bbox"]) for row in rows] == [
        ("in/a.png", 0, [0, 0, 20, 16]),
        ("in/b.png", 0, [1, 0, 20, 16]),
    ]
    dataset = {"images": [{"id": 9, "file_name": "b.png"}], "categories": [{"id": 5, "name": "Red"}]}
    (tmp_path / "test.json").write_text(json.dumps(dataset))
    result = boxwright("detect", "blobs", "in", "-o", "ids.json", "--annotations", "test.json")
    assert result.returncode == 1 and "in/a.png: it is not among" in result.stderr
    (row,) = json.loads((tmp_path / "ids.json").read_text())
    assert (row["image_id"], row["category_id"]) == (9, 5)


def test_a_font_that_lacks_the_labels_is_reported(boxwright, tmp_path, chinese_font):
    write_pictures(tmp_path, "a.png")
    assert "--font" in boxwright("detect", "known", "a.png", "-o", "boxes.png").stderr
    assert boxwright("detect", "known", "a.png", "-o", "words.png", "--font", chinese_font).stderr == ""
    assert (tmp_path / "boxes.png").read_bytes() != (tmp_path / "words.png").read_bytes()


def test_the_examples_run(server, tmp_path):
    write_pictures(tmp_path, "a.jpg")

    def output(*command):
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    plain = output(sys.executable, EXAMPLES / "plain_tritonclient.py", "blobs", "a.jpg", server.grpc_url)
    assert plain == "red 0.80 [0.0, 0.0, 20.0, 16.0]\n"
    assert (
        output(sys.executable, EXAMPLES / "asyncio_folder.py", "seg", ".", server.grpc_url)
        == "a.jpg ['red']\n"
    )
    for model in ("blobs", "seg"):
        reply = json.loads(output("sh", EXAMPLES / "curl.sh", model, "a.jpg", server.http_url))
        assert {o["name"]: o["data"] for o in reply["outputs"]}["det_boxes"] == numbered_box(0)


@pytest.mark.parametrize(("name", "image_format"), [("photo.avif", "AVIF"), ("photo.HEIC", "HEIF")])
def test_a_phones_photo_in_a_folder_is_read_and_drawn(name, image_format, boxwright, tmp_path):
    if image_format == "HEIF":
        pytest.importorskip("pillow_heif", reason="needs the heic extra").register_heif_opener()
    (tmp_path / "in").mkdir()
    Image.fromarray(numbered_frame(0)).save(tmp_path / "in" / name, image_format, quality=100)
    result = boxwright("detect", "blobs", "in", "-o", "out")
    assert (result.returncode, result.stdout) == (0, f"in/{name}: 1 red\n")
    assert Image.open(tmp_path / "out" / f"{name}.jpg").size == (128, 128)


def test_what_a_folder_or_a_glob_leaves_out_is_counted(boxwright, tmp_path):
    write_pictures(tmp_path, "in/a.png", "in/b.gif", "in/sub/c.png")
    assert "in: left out 1 (b.gif): not JPEG" in boxwright("detect", "blobs", "in").stderr
    assert boxwright("detect", "blobs", "in/*").stderr.splitlines() == [
        "in/*: left out 1 (b.gif): not a picture or video format that is read",
        "in/*: left out 1 (sub): a glob enters folders only with **",
    ]


def test_a_capped_answer_says_so(boxwright, tmp_path):
    Image.fromarray(blob_picture(128, 128, ((0, 0, 20, 20), RED), ((60, 60, 90, 90), BLUE))).save(
        tmp_path / "a.png"
    )
    assert "capped" not in "".join(map(str, vars(boxwright("detect", "blobs", "a.png", "--json")).values()))
    words = ["detect", "blobs", "a.png", "a.png", "--max-detections", "1"]
    in_words, in_json = boxwright(*words), boxwright(*words, "--json")
    assert in_words.stdout.count("; capped, so there may be more\n") == 2
    assert [line["capped"] for line in lines(in_json.stdout)] == [True, True]
    (warning,) = in_json.stderr.splitlines()
    assert "a.png: the answer is capped" in warning and "--max-detections" in warning


def test_pages_that_are_not_read_are_named(boxwright, tmp_path):
    first, second = (Image.fromarray(numbered_frame(number)) for number in range(2))
    first.save(tmp_path / "one.tif")
    for name in ("two.tif", "two.png"):
        first.save(tmp_path / name, save_all=True, append_images=[second])
    said = [line.split("; ")[0] for line in boxwright("detect", "blobs", ".").stderr.splitlines()]
    assert said == [f"warning: two.{kind}: only the first of its 2 pages is read" for kind in ("png", "tif")]


def test_a_picture_far_larger_than_the_network_gets_one_hint(boxwright, tmp_path):
    for name, width in (("fits.png", 512), ("wide.png", 513)):
        Image.new("RGB", (width, 64)).save(tmp_path / name)
    (hint,) = boxwright("detect", "blobs", "fits.png", "wide.png", "wide.png").stderr.splitlines()
    assert hint.startswith("note: wide.png is 513x64") and hint.endswith("--tile 128")
    assert boxwright("detect", "blobs", "wide.png", "--tile", "128").stderr == ""
