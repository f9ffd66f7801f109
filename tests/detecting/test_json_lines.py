import json

import numpy as np
import pytest

from boxwright_client import Detections
from boxwright_tools.detecting.records import json_record


@pytest.mark.parametrize("label", ["traffic light", "tv,monitor", "a:b", "café", "\x1b[2J\x9b", '"\\'])
def test_a_json_line_is_the_same_whatever_writes_it(label):
    boxes, scores = np.array([[1.5, 2, 30.25, 40]] * 2, np.float32), np.array([0.9, 0.3], np.float32)
    found = Detections(boxes, scores, np.zeros(2, np.int32), [label, "cat"], (48, 64))
    expected = {"source": "a,b.mp4", "frame": 3, "width": 64, "height": 48, "detections": found.to_dicts()}
    assert json_record("a,b.mp4", found, frame=3) == json.dumps(expected)
