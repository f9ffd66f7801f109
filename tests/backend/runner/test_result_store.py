"""What a runner holds for the steps that have yet to come."""

import pytest

from boxwright.geometry import Placement
from boxwright.runner import result_store
from boxwright.runner.messages import Lost, Result, Unfinished
from boxwright.runner.result_store import ResultStore

PLACEMENT = Placement(1, 1, 1, 1, 0, 0)


def finished(results, token, mask=b"mask"):
    results.expect([token])
    results.finish([token], [Result(PLACEMENT, token, [mask])])


def collected(results, *tokens, keep=False, in_parts=False):
    replies = []
    results.collect(tokens, keep, replies.append, in_parts)
    return replies


def test_a_collector_is_answered_once_by_its_last_job_however_long_the_first_has_waited():
    results = ResultStore(lease_seconds=0)
    finished(results, b"early")
    finished(results, b"cancelled")
    results.expect([b"late"])
    replies = collected(results, b"late", b"early")
    results.expire()
    assert (replies, len(results)) == ([], 2)
    results.finish([b"late"], [Result(PLACEMENT, b"late")])
    assert [[result.kept for result in reply] for reply in replies] == [[b"late", b"early"]]
    assert len(results) == 0


def test_a_collector_in_parts_gets_each_batch_whole_and_once():
    results, tokens = ResultStore(lease_seconds=600), [b"a", b"b", b"c", b"d"]
    a, b, c, d = [Result(PLACEMENT, token) for token in tokens]
    results.expect(tokens)
    first = collected(results, *tokens, in_parts=True)
    results.finish([b"a", b"c"], [a, c])
    results.finish([b"d"], [d])
    second, third = collected(results, b"b", b"d", in_parts=True), collected(results, b"b", in_parts=True)
    results.finish([b"b"], [b])
    assert (first, second, third) == ([[a, Unfinished(), c, Unfinished()]], [[Unfinished(), d]], [[b]])
    assert len(results) == 0


@pytest.mark.parametrize("limit", [("MOST_MASK_BYTES", 35_000), ("MOST_LEFT_BEHIND", 3)])
def test_masks_that_nobody_wants_make_way_for_those_that_are_wanted(monkeypatch, limit):
    monkeypatch.setattr(result_store, *limit)
    results = ResultStore(lease_seconds=600)
    finished(results, b"on its way to postprocess")
    for token in (b"%d" % number for number in range(100)):
        finished(results, token, bytes(10_000))
        collected(results, token, keep=True)
        assert len(results) <= 4
    assert collected(results, b"0") == [[Lost("unknown")]]
    ((last, waiting),) = collected(results, b"99", b"on its way to postprocess")
    assert (last.masks, waiting.masks) == ([bytes(10_000)], [b"mask"])
