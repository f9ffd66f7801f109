"""A model that reads text, in this process: its slots on each device, its cache and its queue."""

import threading

import numpy as np
import pytest

from boxwright import prompts
from boxwright.cpu import text_encoder
from boxwright.cpu.text_encoder import open_text_encoder
from boxwright.manifest import Limits
from boxwright.pictures import admit
from boxwright.pipeline.detection import open_pipeline
from boxwright.prompts import RecentPrompts, for_detector
from boxwright.runner.batcher import QueuedJob
from boxwright.runner.encode_ahead import PromptQueue
from boxwright.runner.messages import Job
from boxwright_client.contract import Parameters, parse_parameters
from boxwright_tools import repository
from boxwright_tools.building.chains import StageOptions, with_stages
from boxwright_tools.building.source_options import SourceOptions
from tests.support.graphs import blob_detector, blob_picture
from tests.support.prompted_graphs import word_detector, word_score

RED, GREEN = ((8, 8, 40, 40), (204, 0, 0)), ((64, 64, 120, 100), (0, 153, 0))
PICTURE = blob_picture(128, 128, RED, GREEN)
DETECTOR = word_detector().manifest.detector


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("words")
    word_detector().save(path)
    return path


def test_each_slot_has_its_own_prompts_and_keeps_none_of_the_last_batchs(folder, device):
    encoder = open_text_encoder(DETECTOR, folder)

    def asked(classes):
        parameters = for_detector(Parameters(classes=classes), DETECTOR)
        return parameters._replace(prompt_vectors=b"".join(encoder.vectors(parameters.prompts)))

    batches = [
        {"sky,leaf,tomato": [2, 1], "red,green=0.9": [0], "sky": []},
        {"sky": [], "green": [0], "hat,cat,dog,sky,leaf,red": [5, 4]},
    ]
    with open_pipeline(folder, device) as pipeline:
        for batch in batches:
            found = pipeline.detect_batch(
                [admit(PICTURE, Limits())] * 3, list(map(asked, batch)), [False] * 3
            )
            assert [each.class_ids.tolist() for each in found] == list(batch.values())
        (found,) = pipeline.detect([PICTURE], Parameters(classes="leaf,red"))
    assert found.boxes.tolist() == [list(RED[0]), list(GREEN[0])]
    assert found.scores == pytest.approx([word_score(204), word_score(153)], abs=1e-5)


def test_a_stage_finds_its_targets_among_each_requests_prompts_by_name(tmp_path):
    repository.publish(tmp_path, "inner", blob_detector())
    stage = StageOptions(str(tmp_path / "inner"), targets="leaf", name="inner")
    with_stages(word_detector(), [stage], SourceOptions()).save(tmp_path)
    with open_pipeline(tmp_path) as pipeline:
        for classes, expected in {"tomato,leaf": [0, 1, 3], "leaf": [0, 2], "sky,green,red": [2, 1]}.items():
            (found,) = pipeline.detect([PICTURE], Parameters(classes=classes))
            assert found.class_ids.tolist() == expected


def test_the_models_thresholds_give_way_to_any_that_are_chosen():
    usual = for_detector(parse_parameters({"classes": "red"}), DETECTOR)
    assert (usual.score_threshold, usual.iou_threshold) == pytest.approx((0.12, 0.3))
    chosen = parse_parameters({"classes": "red", "score_threshold": 0.25, "iou_threshold": 0.7})
    assert for_detector(chosen, DETECTOR)[:2] == pytest.approx((0.25, 0.7))


def test_the_cache_drops_the_prompt_that_was_used_longest_ago(folder, monkeypatch):
    monkeypatch.setattr(text_encoder, "CACHED_PROMPTS", 2)
    encoder = open_text_encoder(DETECTOR, folder)
    list(encoder.vectors(["sky", "leaf", "sky", "hat"]))
    assert np.frombuffer(encoder.cached(["sky", "hat"]), np.float32).tolist() == [0, 0, 1, 0, 0, 0, 0, 1]
    assert encoder.cached(["leaf"]) is encoder.cached(["red"]) is None


def test_a_front_forgets_prompts_before_its_runner_could(monkeypatch):
    now = 0.0
    monkeypatch.setattr(prompts.time, "monotonic", lambda: now)
    recent = RecentPrompts()
    recent.add(["hot", "cold"])
    for now in (31.0, 62.0):  # noqa: B007
        assert recent.has_all(["hot"])
        recent.add(["hot"])
    assert not recent.has_all(["hot", "cold"])
    for number in range(prompts.CACHED_PROMPTS):
        recent.add([str(number)])
    assert not recent.has_all(["hot"])


def test_known_prompts_never_wait_and_a_short_list_passes_a_long_one(folder, monkeypatch):
    encoder, may_go, woken = open_text_encoder(DETECTOR, folder), threading.Event(), threading.Semaphore(0)
    encoded, remember = [], encoder.remember
    monkeypatch.setattr(
        encoder, "remember", lambda *pair: (may_go.wait(), encoded.append(pair[0]), remember(*pair))
    )
    queue = PromptQueue(encoder, woken.release)

    def submit(token, *words):
        return queue.ready_or_hold(QueuedJob(Job(token, "fused", Parameters(prompts=words)), None))

    assert submit(b"long", "1", "2", "3", "4") is submit(b"gone", "5") is submit(b"short", "sky") is None
    assert submit(b"known", "red").job.parameters.prompt_vectors == np.float32([1, 0, 0, 0]).tobytes()
    assert [queued.job.token for queued in queue.remove({b"gone"})] == [b"gone"]
    may_go.set()
    assert woken.acquire(timeout=60) and woken.acquire(timeout=60)
    assert [(each.job.token, error) for each, error in queue.take_finished()] == [
        (b"short", None),
        (b"long", None),
    ]
    assert "5" not in encoded and not queue.waiting
