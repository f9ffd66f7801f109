import copy
from dataclasses import replace

import numpy as np
import pytest

from boxwright_client import Detections, Tracker
from boxwright_client.counting.monitor import Monitor
from boxwright_client.stage_answers import BestClasses, Labels, LabelScores, Texts, Vectors


def car_and_plate(text, score, colour="red", left=0):
    boxes = np.float32([[0, 0, 200, 100], [80, 60, 140, 80]]) + np.float32([left, 0, left, 0])
    class_id = ["red", "blue"].index(colour)
    stages = {
        "number": Texts(Labels(["", text]), np.float32([0, score])),
        "colour": BestClasses(np.int32([class_id, -1]), np.float32([score, 0]), [colour, ""]),
        "extras": LabelScores(np.float32([[score, 0.1], [0, 0]]), ("roof rack", "trailer")),
        "look": Vectors(np.float32([np.eye(2)[class_id], [0, 0]])),
    }
    found = boxes, np.float32([0.9, 0.8]), np.int32([0, 1]), ["car", "plate"], (480, 640)
    return Detections(*found, parents=np.int32([-1, 0]), stages=stages)


def test_parents_and_answers_follow_their_objects():
    found = car_and_plate("AB12", 0.75)

    plate, car = found[[1, 0]].to_dicts()

    assert (plate["parent"], plate["number"], plate["colour"]) == (1, {"text": "AB12", "score": 0.75}, None)
    assert (car["parent"], car["number"], car["look"]) == (None, None, {"vector": [1, 0]})
    assert (car["extras"], plate["extras"]) == ([{"class_id": 0, "label": "roof rack", "score": 0.75}], None)
    assert found.filter(labels="plate").parents.tolist() == [-1]
    assert len(found[found.stages["number"].texts == "AB12"]) == 1
    assert found[:0].to_dicts() == []
    assert "AB12" in str(found)


def test_sure_answers_outvote_more_that_are_unsure():
    tracker = Tracker()
    readings = [("AB12", 0.9, "red")] * 3 + [("A812", 0.3, "blue")] * 4 + [("", 0.2, "red")]

    given = [car_and_plate(*each) for each in readings]
    frames = [tracker.update(each) for each in given]

    assert {(each.stages["number"].texts[1], each.stages["colour"].labels[0]) for each in frames} == {
        ("AB12", "red")
    }
    last = frames[-1].stages
    assert (last["number"].texts[0], last["number"].scores[1]) == ("", pytest.approx(0.9))
    assert last["extras"].scores[0] == pytest.approx([4.1 / 8, 0.1], abs=0.01)
    assert last["look"].vectors[0] == pytest.approx([0.5**0.5] * 2, abs=0.01)
    assert given[3].stages["number"].texts[1] == "A812"


def test_a_class_can_change_and_a_copy_keeps_its_own_votes():
    tracker = Tracker()
    for _ in range(200):
        tracker.update(car_and_plate("AB12", 0.9))
    before = copy.copy(tracker)

    for _ in range(70):
        last = tracker.update(car_and_plate("XY34", 0.9, "blue"))

    assert (last.stages["colour"].labels[0], last.stages["number"].texts[1]) == ("blue", "AB12")
    assert before.votes.answers_of(1)["colour"]["label"] == "red"


def test_an_event_has_its_tracks_answers_and_those_of_objects_inside_it():
    monitor, events = Monitor(), []
    monitor.add("gate", appearances=True)
    frames = [car_and_plate(*[("A812", 0.4), ("AB12", 0.9)][at % 2], left=at) for at in range(21)]

    for at, found in enumerate(frames):
        events += monitor.update([("gate", found, at / 10)])[0].events

    events += monitor.end("gate")

    left = {event.label: event.answers for event in events if event.kind == "leave"}
    assert left["plate"] == {"number": {"text": "AB12", "score": pytest.approx(0.9)}}
    assert (left["car"].keys(), left["car"]["number"]) == (
        {"number", "colour", "extras"},
        left["plate"]["number"],
    )


@pytest.mark.parametrize(
    "frames",
    [
        # It has no track until its plate is blurred.
        [("car", 0.2, "AB12", 0.9)] * 10 + [("car", 0.9, "A812", 0.4)] * 5,
        # It is taken for a truck while its plate can be read.
        [("truck", 0.9, "AB12", 0.9)] * 5 + [("car", 0.9, "", 0)] * 10,
    ],
)
def test_a_vehicle_leaves_with_the_surest_reading_of_its_plate(frames):
    monitor = Monitor()
    monitor.add("gate", appearances=True)
    for at, (label, score, *reading) in enumerate(frames):
        vehicle = {"scores": np.float32([score, 0.8]), "class_ids": np.int32([2 * (label == "truck"), 1])}
        found = replace(car_and_plate(*reading), labels=[label, "plate"], **vehicle)
        monitor.update([("gate", found, at / 10)])

    left = {event.label: event.answers["number"]["text"] for event in monitor.end("gate")}

    assert left == {"car": "AB12", "plate": "AB12"}


def test_ended_tracks_are_forgotten():
    tracker = Tracker()
    for at in range(300):
        tracker.update(car_and_plate("AB12", 0.9), time=1000.0 * (at // 3) + at / 30)
    assert tracker.last_id >= 150 and len(tracker.votes.tallies) <= 102
