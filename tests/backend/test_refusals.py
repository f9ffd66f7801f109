"""A refusal must not keep its batch alive: a batch holds its files, and Triton's shared memory."""

import gc
import weakref
from contextlib import closing

import numpy as np
import pytest

from boxwright.refusal import RefusalError
from boxwright.serving.detector import DetectorHandler
from boxwright.serving.jobs import Job
from boxwright.workspace import open_workspace
from tests.server.traffic import jpeg
from tests.support.graphs import blob_detector
from tests.support.server import with_serving

GOOD = jpeg(np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8))


class File:
    def __init__(self, content):
        self.content = content

    def as_numpy(self):
        return np.array([[self.content]], object)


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
def test_a_batch_with_a_refusal_is_freed_at_once(tmp_path, device, no_garbage_collection, file, parameters):
    prepared = with_serving(blob_detector(), device=device, max_batch=2)
    prepared.save(tmp_path)
    with closing(DetectorHandler(open_workspace(prepared.manifest, tmp_path), "fused")) as handler:
        jobs = [Job({"image": File(file)}, parameters, []), Job({"image": File(GOOD)}, "{}", [])]
        neighbour = weakref.ref(jobs[1].inputs["image"])
        replies = handler.handle(jobs)
        assert [isinstance(reply, RefusalError) for reply in replies] == [True, False]
        del jobs, replies
        assert neighbour() is None
