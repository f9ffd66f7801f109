"""A refusal must not keep its batch alive: a batch holds its files, and Triton's shared memory."""

import gc
import weakref

import numpy as np
import pytest

from boxwright.refusal import RefusalError
from boxwright.serving.requests import Request
from tests.backend.fronts import fused_front
from tests.server.traffic import jpeg
from tests.support.graphs import blob_detector

GOOD = jpeg(np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8))


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    with fused_front(blob_detector(), tmp_path_factory.mktemp("model")) as opened:
        yield opened


@pytest.fixture
def no_garbage_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    ("file", "parameters"),
    [
        pytest.param(b"", "{}", id="empty"),
        pytest.param(b"plain text", "{}", id="text"),
        pytest.param(GOOD[: len(GOOD) // 2], "{}", id="cut-short"),
        pytest.param(GOOD, '{"score_threshold": 1.5}', id="threshold"),
    ],
)
def test_a_batch_with_a_refusal_is_freed_at_once(front, no_garbage_collection, file, parameters):
    sent = [(file, parameters), (GOOD, "{}")]
    requests = [Request({"image": np.array([[content]], object)}, settings, []) for content, settings in sent]
    neighbour = weakref.ref(requests[1].inputs["image"])
    replies = front.handle(requests)
    assert [type(reply) for reply in replies] == [RefusalError, dict]
    del requests, replies
    assert neighbour() is None
