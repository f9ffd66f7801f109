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
from tests.support.graphs import blob_picture
from tests.support.waiting import wait_until

ALL = ("--save", "yolo,coco,crops")
JOURNAL = ".boxwright-journal.jsonl"
DEEP = ("d" * 200 + "/") * 10


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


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
    for dataset in (["--data", "out"], ["--images", "out/images", "--annotations", "out/annotations.json"]):
        report = json.loads(boxwright("eval", model, *dataset, "--json").stdout)
        assert (report["images"], report[kind]["ap"]) == (4, 1)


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
