from types import SimpleNamespace

from boxwright.serving import workers
from boxwright.usage import SharedUsage, Usage


def test_a_long_rest_is_not_taken_for_a_long_batch_but_a_long_batch_is(monkeypatch):
    """A `--tensors` worker ends itself when its batch seems too old."""
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(workers, "time", SimpleNamespace(monotonic=lambda: clock.now))
    handler = SimpleNamespace(usage=Usage(), release_spare_memory=lambda: None)
    worker = workers.BatchWorker(handler, SharedUsage(), report_failure=None)
    clock.now = 1000
    assert worker.keep_house() == 0
    with worker.turn:
        assert worker.keep_house() == 0
        clock.now = 1200
        assert worker.keep_house() == 200
