"""`detect --save` and `--resume`."""

import io
import json
import subprocess
import sys

import numpy as np
import psutil
import pytest
import yaml
from PIL import Image

from tests.clients.scenes import RED, numbered_box
from tests.detecting.files import write_pictures
from tests.support.field_graphs import SHADES, shade_classifier
from tests.support.graphs import blob_detector, blob_picture
from tests.support.server import serving
from tests.support.waiting import wait_until
from tests.video.clips import write_clip

ALL = ("--save", "yolo,coco,crops")
JOURNAL = ".boxwright-journal.jsonl"
DEEP = ("d" * 200 + "/") * 10


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def splits_in(folder):
    data = yaml.safe_load((folder / "data.yaml").read_text())
    return [(folder / data[split]).read_text().splitlines() for split in ("train", "val")]


def sideways_photo():
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    upright = blob_picture(128, 96, ((16, 32, 48, 96), RED))
    Image.fromarray(np.rot90(upright)).save(file, "JPEG", exif=exif, quality=98, subsampling=0)
    return file.getvalue()


@pytest.mark.parametrize(("model", "kind"), [("blobs", "box"), ("seg", "mask")])
def test_a_model_scores_full_marks_on_its_own_dataset(boxwright, tmp_path, model, kind):
    write_pictures(tmp_path, "in/x/a.png", "in/x_a.png")
    (tmp_path / "in/phone.JPEG").write_bytes(sideways_photo())
    Image.fromarray(blob_picture(64, 64)).save(tmp_path / "in/empty.bmp")
    assert boxwright("detect", model, "in", "in/x_a.png", *ALL, "-o", "out").returncode == 0
    saved = contents(tmp_path / "out")
    assert {name for name in saved if name.startswith(("images", "crops"))} == {
        *("images/empty.png", "images/phone.jpg", "images/x_a.png", "images/x_a-2.png"),
        *("crops/red/phone_0.jpg", "crops/red/x_a_0.jpg", "crops/red/x_a-2_0.jpg"),
    }
    assert (saved["labels/empty.txt"], saved["images/phone.jpg"]) == (b"", sideways_photo())
    assert Image.open(tmp_path / "out/crops/red/phone_0.jpg").size == (32, 64)
    assert yaml.safe_load(saved["data.yaml"])["names"] == {0: "red", 1: "green", 2: "blue"}
    train, val = splits_in(tmp_path / "out")
    assert sorted(train + val) == sorted(f"./{name}" for name in saved if name.startswith("images"))
    (tmp_path / "out").rename(tmp_path / "moved")
    for dataset, images in [
        (["--data", "moved"], len(val)),
        (["--data", "moved", "--split", "train"], len(train)),
        (["--images", "moved/images", "--annotations", "moved/annotations.json"], 4),
    ]:
        report = json.loads(boxwright("eval", model, *dataset, "--json").stdout)
        assert (report["images"], report[kind]["ap"]) == (images, 1)


def test_a_lone_videos_end_is_set_aside_and_stays_so_when_photos_are_added(boxwright, tmp_path):
    write_clip(tmp_path / "a#1.mp4", 10)
    assert "8 in train, 2 in val" in boxwright("detect", "blobs", "a#1.mp4", *ALL, "-o", "out").stderr
    write_pictures(tmp_path, *(f"{number}.png" for number in range(10)))
    assert boxwright("detect", "blobs", "a#1.mp4", ".", *ALL, "-o", "out", "--resume").returncode == 0
    train, val = splits_in(tmp_path / "out")
    assert len(train + val) == 20
    assert [name for name in val if "#" in name] == ["./images/a#1_000008.jpg", "./images/a#1_000009.jpg"]


def test_a_classifiers_splits_have_the_same_folders_and_no_picture_in_common(boxwright, tmp_path):
    def save(shades, *words):
        for shade in shades:
            Image.new("L", (32, 32), shade).save(tmp_path / f"in/{shade}.png")
        result = boxwright("detect", "shade", "in", *url, "--score", 0.6, "--save=yolo", "-o", "out", *words)
        assert result.returncode == 0 and ", 1 in neither" in result.stderr
        return {tuple(path.parts[-3:]) for path in (tmp_path / "out").glob("*/*/*.png")}

    (tmp_path / "in").mkdir()
    models = {"shade": shade_classifier(blob_detector().manifest)}
    with serving(tmp_path / "repo", models, drain=False) as own:
        url = ["--url", own.grpc_url]
        first = save([10, 20, 30, 128, 250])
        folders = {tuple(path.parts[-2:]) for path in (tmp_path / "out").glob("*/*") if path.is_dir()}
        assert folders == {(split, label) for split in ("train", "val") for label in SHADES}
        assert {each[:2] for each in first} == folders - {("val", SHADES[1])} and len(first) == 4
        both = save([240, *range(31, 40)], "--resume")
        assert first < both and {each[:2] for each in both} == folders and len(both) == 14
        report = json.loads(boxwright("eval", "shade", *url, "--data", "out", "--json").stdout)
    assert (report["images"], report["top1"]) == (sum(each[0] == "val" for each in both), 1)


def test_a_killed_run_resumes_to_the_same_dataset_and_leaves_no_process(boxwright, server, tmp_path):
    write_pictures(tmp_path, *(f"in/{DEEP}{number:02}.png" for number in range(64)))
    # Long names fill the pipe, which holds the command up until it is killed.
    words = ["blobs", "in", *ALL, "--processes", "2"]
    line = [sys.executable, "-m", "boxwright_tools", "detect", "--url", server.grpc_url, *words, "-o", "cut"]
    with subprocess.Popen(line, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as command:
        command.stdout.read(1)
        workers = psutil.Process(command.pid).children(recursive=True)
        command.kill()
    assert len(workers) >= 2
    wait_until(lambda: not any(map(is_alive, workers)))
    assert not (tmp_path / "cut/annotations.json").exists()
    with (tmp_path / "cut" / JOURNAL).open("ab") as journal:
        journal.write(b'{"key":"cut sho')
    (tmp_path / "cut/images/.63.0123456789ab").touch()
    resumed = boxwright("detect", "blobs", "in", *ALL, "-o", "cut", "--resume")
    assert resumed.returncode == 0 and 0 < len(resumed.stdout.splitlines()) < 64
    boxwright("detect", "blobs", "in", *ALL, "-o", "whole", "--processes", "1")
    assert contents(tmp_path / "cut") == contents(tmp_path / "whole")


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_resuming_adds_new_pictures_but_not_the_datasets_own(boxwright, tmp_path):
    write_pictures(tmp_path, "b.png")
    boxwright("detect", "blobs", ".", *ALL, "-o", "out")
    write_pictures(tmp_path, "a.png")
    (tmp_path / "out/labels/b.txt").write_text("corrected")
    assert boxwright("detect", "blobs", ".", *ALL, "-o", "out", "--resume").stdout == "a.png: 1 red\n"
    saved = contents(tmp_path / "out")
    coco = json.loads(saved["annotations.json"])
    assert [image["file_name"] for image in coco["images"]] == ["a.png", "b.png"]
    assert coco["annotations"][0]["bbox"][:2] == numbered_box(0)[:2]
    assert saved["labels/b.txt"] == b"corrected"


def test_nothing_of_an_earlier_dataset_is_overwritten(boxwright, tmp_path):
    write_pictures(tmp_path, "a.png", "theirs/images/a.png")
    (tmp_path / "empty.jpg").touch()
    assert boxwright("detect", "blobs", "empty.jpg", "--save", "yolo", "-o", "out").returncode == 1
    boxwright("detect", "blobs", "a.png", *ALL, "-o", "out")
    (tmp_path / "out/annotations.json").write_text("corrected")
    before = contents(tmp_path)
    for words, cause in [
        (["-o", "out"], "--resume"),
        (["-o", "out", "--resume", "--score", "0.5"], "begun with"),
        (["-o", "out", "--resume"], "has been edited"),
        (["-o", "theirs", "--resume"], "not from"),
        (["-o", "new", "--save", "voc"], "choose from"),
        ([], "is a folder"),
    ]:
        result = boxwright("detect", "blobs", "a.png", *ALL, *words)
        assert result.returncode and cause in " ".join(result.stderr.replace("│", " ").split())
    assert contents(tmp_path) == before
