import numpy as np

from boxwright_client import Detections
from boxwright_client.stage_answers import BestClasses
from boxwright_tools.detecting.inputs import InputSource
from boxwright_tools.detecting.records import PictureResult, summary_line


def line_of(labels, **further):
    count = len(labels)
    scores = np.float32([0.5**rank for rank in range(1, count + 1)])
    found = Detections(
        np.zeros((count, 4), np.float32), scores, np.zeros(count, np.int32), labels, (9, 9), **further
    )
    return summary_line(PictureResult(InputSource("picture", "a.jpg", "a.jpg"), found))


def test_a_classifier_shows_its_top_classes_with_scores():
    assert line_of(list("abcdef"), from_classifier=True) == "a.jpg: a 0.50, b 0.25, c 0.12, d 0.06, e 0.03"


def test_a_second_stages_labels_follow_the_first():
    second = BestClasses(np.int32([-1, 0, 1, 1]), np.float32([0, 1, 1, 1]), ["", "pug", "beagle", "beagle"])
    line = line_of(["cat", "dog", "dog", "dog"], stages={"second": second})
    assert line == "a.jpg: 3 dog (2 beagle, 1 pug), 1 cat"
