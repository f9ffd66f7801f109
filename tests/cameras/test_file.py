"""The YAML file: what it may say, and edits to it."""

import json
import random
import re

import pytest

from boxwright_client import InvalidInputError, ModelDescription
from boxwright_tools.cameras.camera_json import shown_settings, written_settings
from boxwright_tools.cameras.watch_file import NameTakenError, UneditableError, WatchFile

YOLO = ModelDescription("yolo", ("1",), "detect", ("person", "car"), (), 8, (), None)
SHOP = """\
# one
model: yolo   # two
keep: {days: 7}
notify:
  home: {mqtt: "mqtt://user:p#ss@broker", prefix: shop/1, home_assistant: yes}
cameras:      # three
    # four
    till:
        url: rtsp://viewer:${TILL_PASSWORD}@camera-1/live?token=t0ken#1   # five
        lines: {door: [640, 0, 640, 1080], no: "1,2,3,4"}  # six
        zones:
            bay:      # seven
            - [0, 400]   # eight
            - [600, 400]
            - [600, 720]
            # nine
            queue: {points: [700, 400, 1200, 400, 1200, 900],  # ten
                    linger_seconds: 10, crowd: 5}
        ignore:
    "01": rtsp://camera-2/live  # eleven
    yard: {url: 'rtsp://camera-3/live', max_fps: 5}
# twelve
snapshots: [linger, cross]"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("TILL_PASSWORD", "hunter2")
    (path := tmp_path / "shop.yaml").write_text(SHOP)
    return path


def opened(path):
    return WatchFile(path, lambda: {"yolo": YOLO})


def shown(file, name):
    return shown_settings(written_settings(file.settings.cameras[name], file.settings.camera_nodes[name][1]))


def test_an_edit_changes_only_its_own_text(path):
    file = opened(path)
    till = shown(file, "till")
    assert till["url"] == "rtsp://***@camera-1/live?***"
    assert not file.put("till", till)
    assert path.read_text() == SHOP
    till["zones"]["queue"]["crowd"] = 6
    file.put("till", till)
    assert path.read_text() == SHOP.replace("crowd: 5", "crowd: 6")
    assert "viewer:hunter2@" in file.settings.cameras["till"].source.address


@pytest.mark.parametrize(
    ("encoding", "line_break"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_random_edits_keep_every_comment(path, encoding, line_break):
    rng, comments = random.Random(encoding), sorted(re.findall(r"# \w+", SHOP))
    for _ in range(4):
        path.write_bytes(SHOP.replace("\n", line_break).encode(encoding))
        file = opened(path)
        for _ in range(8):
            name = rng.choice(["till", "till", "01", "yard", "no", "a: b", "入口 #2"])
            if name in file.settings.cameras and rng.random() < 0.25:
                assert file.delete(name) and name not in file.settings.cameras
                continue
            camera = shown(file, name) if name in file.settings.cameras else {"url": "rtsp://new/live"}
            for key, points in (
                ("lines", [1, 2, 3]),
                ("zones", [0, 0, 9, 0, 9]),
                ("ignore", [0, 0, 9, 0, 9]),
            ):
                kept = {place: shape for place, shape in camera.get(key, {}).items() if rng.random() < 0.6}
                drawn = rng.sample(["door", "bay", "queue", "=1, {2}"], rng.randrange(3))
                camera[key] = kept | {
                    place: {"points": [*points, rng.randrange(1, 99) / 2]} for place in drawn
                }
            file.put(name, camera)
            assert shown(file, name) == camera
        text = path.read_bytes().decode(encoding)
        assert sorted(re.findall(r"# \w+", text)) == comments
        assert text.count("\n") == text.count(line_break)
        assert opened(path).settings.snapshots == {"linger", "cross"}


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        ({"url": "shop.yaml"}, "only in the YAML file"),
        ({"url": "file:///shop.yaml"}, "only in the YAML file"),
        ({"url": "0"}, "only in the YAML file"),
        ({"url": "rtsp://a:${TILL_PASSWORD}@elsewhere/"}, "only in the YAML file"),
        ({"url": "rtsp://a:b@/live"}, "no host"),
        ({"ca": "shop.yaml"}, "only in the YAML file"),
        ({"url": "rtsp://***@elsewhere/live?***"}, "type it whole"),
        ({"lines": {"door": [1, 2, 3]}}, "^door: a line is 4 numbers"),
        ({"classes": "dog"}, "dog"),
        ({"model": "other"}, "no model 'other'"),
        ({"colour": "red"}, "not 'colour'"),
        ([], "JSON object"),
    ],
)
def test_a_bad_camera_from_the_api_changes_nothing(path, sent, cause):
    with pytest.raises(InvalidInputError, match=cause):
        opened(path).put("till", sent)
    assert path.read_text() == SHOP


def test_text_from_a_web_page_is_read_and_edited(path):
    expected = shown(opened(path), "till")
    path.write_text(re.sub(r"(?m)(?<=:) |^ +", lambda spaces: "\xa0" * len(spaces[0]), SHOP))
    assert (file := opened(path)).delete("yard") and shown(file, "till") == expected


def test_names_that_json_escapes_are_whole_and_those_that_no_route_reaches_are_refused(path):
    path.write_text(json.dumps({"cameras": {"🚪": {"url": "rtsp://a/", "lines": {"\ud800": [0, 1, 2, 3]}}}}))
    file = opened(path)
    assert [*file.settings.cameras["🚪"].places.lines] == ["\ufffd"]
    for name in ("..", "a/live"):
        with pytest.raises(InvalidInputError, match="a camera's name"):
            file.put(name, {"url": "rtsp://a/"})
    assert file.delete("🚪") and not opened(path).settings.cameras


def test_another_address_inherits_no_password(path):
    (file := opened(path)).put("till", {"url": "rtsp://elsewhere/live"})
    assert file.settings.cameras["till"].source.address == "rtsp://elsewhere/live"


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ("# one", "```yaml", "line 1: .*remove the lines of ```"),
        ("days: 7", "days: 0", "line 3: days: it must be above 0"),
        ("mqtt://user", "http://user", "line 5: home: its address must be mqtt://"),
        ("@broker", "@broker:port", "line 5: home: its address"),
        ("shop/1", "shop/+", "line 5: prefix"),
        ("model: yolo", "modle: yolo", "line 2: the file can have"),
        ("model: yolo", "score_threshold: 7", "line 2: score_threshold"),
        ("model: yolo", "model: other", "line 8: till: the server has no model"),
        ("max_fps: 5", "classes: dog", "line 21: yard: .*dog"),
        ("cross]", "crossing]", "line 23: snapshots: the events are"),
    ],
)
def test_a_bad_edit_names_its_line_and_changes_nothing(path, good, bad, message):
    file = opened(path)
    before = file.settings
    path.write_text(SHOP.replace(good, bad))
    assert not file.take_saved_change()
    with pytest.raises(InvalidInputError, match=message) as raised:
        file.take_saved_change()
    assert file.settings is before and "p#ss" not in str(raised.value)
    with pytest.raises(UneditableError, match=message):
        file.delete("01")


def test_edits_that_cannot_be_saved_are_refused(path):
    file = opened(path)
    with pytest.raises(NameTakenError):
        file.put("till", {}, must_be_new=True)
    path.write_text(text := "cameras:\n  a: &same {url: 'rtsp://a/'}\n  b: *same\n")
    with pytest.raises(UneditableError, match="anchor"):
        file.put("a", {"max_fps": 1})
    path.chmod(0o444)
    with pytest.raises(UneditableError, match="read-only"):
        file.delete("b")
    assert path.read_text() == text


def test_a_missing_file_is_started_and_takes_the_only_model(tmp_path):
    assert opened(path := tmp_path / "new.yaml").put(
        "door", {"url": "rtsp://a/b", "lines": {"in": [0, 1, 2, 3]}}
    )
    assert path.read_text().endswith(
        "cameras:\n  door:\n    url: 'rtsp://a/b'\n    lines:\n"
        "      in: {points: [0, 1, 2, 3]}\n    model: yolo\n"
    )
