import pytest

from boxwright_client import Camera, InvalidInputError
from boxwright_client.counting import Line, Zone
from boxwright_client.video.sources_file import follow_sources

CLEAN = """\
door:
  url: rtsp://viewer:${DOOR_PASSWORD}@camera-1/live   # from the environment
  lines: {entrance: [640, 0, 640, 720]}
no:
  url: clip.mp4
  zones: {01: [0, 400, 600, 400, 600, 720]}
"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("DOOR_PASSWORD", "p@ss/w#rd: [")
    (tmp_path / "clip.mp4").touch()
    (tmp_path / "cameras.yaml").write_text(CLEAN)
    return tmp_path / "cameras.yaml"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("[640, 0, 640, 720]", "[[640, 0], [640.0, 720]]").encode(),
        CLEAN.replace("[640, 0, 640, 720]", "'640,0,640,720'").encode(),
        (CLEAN + "  lines:\n").encode(),
    ],
)
def test_a_file_as_people_save_it(path, content):
    path.write_bytes(content)
    assert follow_sources(path).value == {
        "door": Camera(
            "rtsp://viewer:p%40ss%2Fw%23rd:%20%5B@camera-1/live", lines={"entrance": Line([640, 0, 640, 720])}
        ),
        "no": Camera(path.with_name("clip.mp4"), zones={"01": Zone([0, 400, 600, 400, 600, 720])}),
    }


@pytest.mark.parametrize(
    ("classes", "size"),
    [
        ("person,car=0.5", "[1920, 1080]"),
        ("[person, car=0.5]", "1920x1080"),
        ("{person, car: 0.5}", "1920, 1080"),
    ],
)
def test_a_camera_has_settings_of_its_own(path, classes, size):
    path.write_text(
        f"""\
till:
  url: rtsps://camera/live
  insecure: Yes
  model: other
  classes: {classes}
  score_threshold: 0.4
  max_detections: 50
  max_fps: 10
  size: {size}
  zones:
    queue: {{points: [0, 0, 9, 0, 9, 9], linger_seconds: 10, crowd: 5, classes: person}}
  ignore: {{road: [0, 0, 5, 0, 5, 5]}}
"""
    )
    assert follow_sources(path).value["till"] == Camera(
        "rtsps://camera/live",
        insecure=True,
        model="other",
        classes="person,car=0.5",
        score_threshold=0.4,
        max_detections=50,
        max_fps=10,
        size=(1920, 1080),
        zones={"queue": Zone([0, 0, 9, 0, 9, 9], linger_seconds=10, crowd=5, classes="person")},
        ignore={"road": [0, 0, 5, 0, 5, 5]},
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is empty"),
        ("- URL", "line 1: the file must give each camera a name"),
        ("a: URL\na: URL", "line 2: a is there twice"),
        ("a:\n\turl: URL", "line 2: .* not tabs"),
        ("a:\n  url: 'URL", "not YAML"),
        ("a:\n  url:URL", "line 2: a's url is not"),
        ("a: {url:URL}", "space after its colon"),
        ("URL: {}", "a name is missing"),
        ("a: {uri: URL}", "but not 'uri'"),
        ("a: {lines: {}}", "a needs a url"),
        ("a: {url: xURL}", "a's url is not"),
        ("a: URL/${UNSET}", "no variable UNSET"),
        ("a: rtsp://me:${hunter2@camera", r"as \$\{NAME\}"),
        ("a: {url: URL, lines: [1, 2, 3, 4]}", "needs a name"),
        ("a: {url: URL, lines: {b: [1, 2, 3, URL]}}", "b: its value number 4"),
        ("a: {url: URL, zones: {b: &loop [*loop]}}", "b: its value number 1"),
        ("a: {url: URL, max_fps: 5 fps}", "max_fps: it must be a number"),
        ("a: {url: URL, max_fps: nan}", "a: max_fps must be above 0"),
        ("a: {url: URL, score_threshold: 50}", "from 0 to 1"),
        ("a: {url: URL, classes: URL}", "classes: an address belongs after url"),
        ("a: {url: URL, size: [1920]}", "size: it must be a width and a height"),
        ("a: {url: URL, insecure: maybe}", "true or false"),
        ("a: {url: URL, ca: gone.pem}", "cannot read .*gone.pem"),
        ("a:\n  url: URL\n  zones:\n    b: {crowd: 5}", "line 4: b needs its points"),
        ("a: {url: URL, zones: {b: {points: '0,0,9,0,9,9', crowd: 1.5}}}", "b: crowd must be a whole number"),
        ("a: {url: URL, lines: {b: {points: '0,0,9,0', crowd: 1}}}", "but not 'crowd'"),
        pytest.param("[" * 600, "not YAML", id="deep"),
        pytest.param("#" * 1_000_001, "larger than", id="large"),
    ],
)
def test_a_slip_is_named_without_the_password(path, text, cause):
    path.write_text(text.replace("URL", "rtsp://me:hunter2@camera/live"))
    with pytest.raises(InvalidInputError, match=f"cameras.yaml: .*{cause}") as refusal:
        follow_sources(path)
    assert "hunter2" not in str(refusal.value)


def test_a_change_counts_once_it_has_settled_and_a_bad_one_is_told_once(path):
    file = follow_sources(path)
    for text in ("", "a: rtsp://cam", "a: rtsp://camera"):
        path.write_text(text)
        assert file.saved_change() is None
    assert file.saved_change()["a"].source.address == "rtsp://camera"
    path.unlink()
    assert file.saved_change() is None
    with pytest.raises(InvalidInputError, match="No such file"):
        file.saved_change()
    assert file.saved_change() is None
