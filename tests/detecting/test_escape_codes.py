"""Labels come from other people's files, and must reach the terminal as text."""

import numpy as np
import pytest

from boxwright_client import Detections
from boxwright_tools.console import log, markdown_table, out
from boxwright_tools.detecting.inputs import InputSource
from boxwright_tools.detecting.records import PictureResult, summary_line
from tests.video.clips import write_clip

LABEL = "猫\x1b[2J\x9b31m\r\u202e"
AS_TEXT = r"猫\x1b[2J\x9b31m\r\u202e"


def test_a_summary_is_one_line_of_text():
    found = Detections(np.zeros((1, 4), np.float32), np.float32([1]), np.int32([0]), [LABEL], (9, 9))

    assert (
        summary_line(PictureResult(InputSource("picture", "", "a\nb.jpg"), found))
        == rf"a\nb.jpg: 1 {AS_TEXT}"
    )


@pytest.mark.parametrize(("console", "newline"), [(log, r"\n"), (out, "\n")])
def test_reports_are_text_and_a_message_is_one_line(console, newline, capsys):
    console.print(f"labels\n{LABEL}")

    assert "".join(capsys.readouterr()) == f"labels{newline}{AS_TEXT}\n"


def test_a_cell_cannot_add_a_row_to_a_table():
    assert markdown_table([{"name": "a\n| b"}]).splitlines()[2:] == [r"| a\n| b |"]


def test_a_name_forges_no_line_in_an_error_a_warning_or_the_last_words(boxwright, tmp_path):
    forged = "\nforged\r\x85\u2028forged"
    (tmp_path / f"bad{forged}.jpg").touch()
    write_clip(tmp_path / f"a{forged}.mp4", 2)
    words = [f"bad{forged}.jpg", f"gone{forged}", f"a{forged}.mp4", "--line", f"b{forged}=500,0,500,9"]
    ran = boxwright("detect", "blobs", *words)
    failed = boxwright("detect", "blobs", words[0], "-o", f"bad{forged}.jpg/out.json")

    said = (ran.stdout + ran.stderr + failed.stderr).splitlines()
    assert sum(r"\nforged\r\x85\u2028forged" in line for line in said) == 8 == len(said) - 1
