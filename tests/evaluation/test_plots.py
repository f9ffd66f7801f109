import io
from collections import Counter

import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure
from PIL import Image

from boxwright_tools.evaluation.comparison import Mark
from boxwright_tools.evaluation.operating_points import ConfusionCounts, confusion_of
from boxwright_tools.evaluation.plots.charts import confusion_matrix
from boxwright_tools.evaluation.plots.fonts import lettering
from tests.clients.scenes import GREEN, RED
from tests.evaluation.datasets import box_line, write_yolo

LEFT, RIGHT = (8, 8, 40, 40), (64, 64, 120, 100)


def test_the_worst_picture_shows_its_miss_and_its_false_find(boxwright, tmp_path):
    right = ([(LEFT, GREEN)], [box_line(1, LEFT)])
    write_yolo(tmp_path, [right, ([(LEFT, RED)], [box_line(2, RIGHT)])], ["red", "green", r"$\nosuch{$ _"])
    plots = tmp_path / "plots"
    plots.mkdir()
    for earlier in ("worst-02.jpg", "mine.jpg"):
        (plots / earlier).touch()

    assert boxwright("eval", "blobs", "--data", ".", "--plots", plots).returncode == 0

    assert {path.stem for path in plots.iterdir()} == {
        *("confusion-matrix", "precision-recall", "precision-recall-by-class", "worst-01", "mine")
    }
    pixels = np.asarray(Image.open(plots / "worst-01.jpg"), int)[-1000:]
    for colour, box in (((255, 213, 0), RIGHT), ((255, 79, 163), LEFT)):
        rows, columns = np.nonzero(np.abs(pixels - colour).max(axis=2) < 50)
        extent = np.array([columns.min(), rows.min(), columns.max(), rows.max()]) * 128 / 1000
        np.testing.assert_allclose(extent, box, atol=3)  # with its caption


def test_a_failed_start_makes_no_folder_for_the_plots(boxwright, tmp_path):
    assert boxwright("eval", "nothing", "--data", ".", "--plots", "plots").returncode == 1
    assert not any(tmp_path.iterdir())


def test_a_false_find_on_a_missed_object_is_a_confusion():
    def mark(category, x, score=0.0):
        return Mark(0, category, (x, 0, 10, 10), score, False)

    tally = ConfusionCounts(
        [mark(1, 90)], [mark(1, 0), mark(2, 30)], [mark(3, 0, 0.5), mark(2, 1, 0.9), mark(2, 36, 0.7)]
    )
    assert confusion_of({0: tally}) == {(1, 1): 1, (1, 2): 1, (None, 3): 1, (None, 2): 1, (2, None): 1}


def test_a_thousand_classes_keep_their_worst_and_every_count():
    confusion = Counter({(n, n): 2 for n in range(1000)} | {(998, 999): 5, (3, None): 1})
    (axes,) = confusion_matrix(confusion, {n: f"class {n}" for n in range(1000)}, "").axes
    rows = [label.get_text() for label in axes.get_yticklabels()]
    assert rows[-3:] == ["class 998", "class 999", "(900 other classes)"]
    assert sum(int(text.get_text()) for text in axes.texts) == confusion.total()


def test_an_installed_font_draws_other_scripts(chinese_font):
    def drawn(text):
        with lettering([text], None) as missing, io.BytesIO() as file:
            figure = Figure((1, 1))
            figure.text(0.1, 0.5, text)
            figure.savefig(file, format="raw")
            return missing, file.getvalue()

    (missing, first), (_, second) = drawn("行人"), drawn("车辆")
    assert not missing and first != second


def test_characters_that_no_font_has_are_named(monkeypatch, capsys):
    monkeypatch.setattr(font_manager, "findSystemFonts", list)
    with lettering(["кот", "狗"], None) as missing:
        assert missing == {"狗"}
    assert "no font has 狗" in capsys.readouterr().err
