"""Labels come from other people's files, and must reach the terminal as text."""

import numpy as np
import pytest

from boxwright_client import Detections
from boxwright_tools.console import log, out
from boxwright_tools.detecting.inputs import Source
from boxwright_tools.detecting.records import summary_line
from boxwright_tools.detecting.results import Result

LABEL = "猫\x1b[2J\x9b31m\r\u202e"
AS_TEXT = r"猫\x1b[2J\x9b31m\r\u202e"


def test_a_summary_is_one_line_of_text():
    found = Detections(np.zeros((1, 4), np.float32), np.float32([1]), np.int32([0]), [LABEL], (9, 9))

    assert summary_line(Result(Source("picture", "", "a\nb.jpg"), found)) == rf"a\nb.jpg: 1 {AS_TEXT}"


@pytest.mark.parametrize("console", [log, out])
def test_reports_and_messages_are_text(console, capsys):
    console.print(f"labels\n{LABEL}")

    assert "".join(capsys.readouterr()) == f"labels\n{AS_TEXT}\n"
