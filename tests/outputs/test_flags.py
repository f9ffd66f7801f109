import pytest
import typer
from PIL import Image

from boxwright_client import BoxwrightError
from boxwright_tools.measuring.reports import check_plot_path
from tests.clients.scenes import BLUE, RED
from tests.support.commands import subcommands
from tests.support.graphs import blob_picture

OUTPUTS = [
    ["detect", "yolo", "a.mp4", "-o"],
    ["detect", "yolo", "a.mp4", "--events"],
    ["detect", "yolo", "a.mp4", "--summary"],
    ["eval", "yolo", "--data", "d", "--plots"],
    ["bench", "yolo", "--images", "d", "--plot"],
    ["tune", "yolo", "--images", "d", "--plot"],
    ["demo", "-o"],
]


def in_words(message):
    return " ".join(message.replace("│", " ").split())


@pytest.mark.parametrize("name", subcommands())
def test_no_option_silently_drops_a_value(name):
    command = subcommands()[name]
    for option in command.params:
        if option.param_type_name == "option" and not (option.multiple or option.is_flag):
            with pytest.raises(typer.BadParameter, match="given 2 times"):
                command.make_context(name, [option.opts[0], "1", f"{option.opts[0]}=2"])


def test_two_spellings_of_one_option_are_refused_too(boxwright):
    result = boxwright("detect", "yolo", "a.jpg", "-o", "a.json", "--json", "--json", "--output", "out")
    assert result.status == 2 and "'-o': it is given 2 times" in in_words(result.err)


def test_repeated_classes_are_joined(boxwright, clients_server, tmp_path):
    Image.fromarray(blob_picture(128, 128, ((0, 0, 20, 20), RED), ((60, 60, 90, 90), BLUE))).save("a.png")
    words = ["detect", "blobs", "a.png", "--url", clients_server.grpc_url, "--classes", "red"]
    assert boxwright(*words).out == "a.png: 1 red\n"
    assert boxwright(*words, "--classes", "blue=0.1,green").out.count(" 1 ") == 2


@pytest.mark.parametrize("words", OUTPUTS, ids=" ".join)
def test_a_url_or_an_empty_word_is_no_place_for_an_output(boxwright, tmp_path, words):
    for word, cause in (("s3://me:secret@bucket/a.png", "not a URL (s3://)"), ("", "empty")):
        result = boxwright(*words, word)
        assert result.status == 2 and cause in in_words(result.err) and "secret" not in result.err
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ([*OUTPUTS[0], "RTSP://server/live"], "mkfifo"),
        ([*OUTPUTS[1], "mqtt://broker/events"], "mosquitto_pub"),
        ([*OUTPUTS[3], "-"], "cannot go to stdout"),
    ],
)
def test_a_refusal_says_what_to_do(boxwright, words, advice):
    result = boxwright(*words)
    assert result.status == 2 and advice in in_words(result.err)


def test_a_plot_never_replaces_one_of_the_images(tmp_path):
    (tmp_path / "a.png").touch()
    with pytest.raises(BoxwrightError, match="one of the images"):
        check_plot_path(tmp_path / "a.png", tmp_path)
