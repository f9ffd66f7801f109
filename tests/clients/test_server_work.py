"""How much work a client makes the server do, by the server's own statistics."""

import pytest

from boxwright.manifest import Serving
from tests.clients.scenes import numbered_file
from tests.support.graphs import blob_detector
from tests.support.server import serving, statistics


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Not the shared one, which may still be counting another test's requests."""
    models = {
        "blobs": blob_detector(serving=Serving(layout="fused", max_batch=8)),
        "seg": blob_detector(masks=True, serving=Serving(layout="ensemble", max_batch=8)),
    }
    with serving(tmp_path_factory.mktemp("repo"), models) as running:
        yield running


def test_many_fill_the_servers_batches(client, server):
    before = statistics(server, "blobs")
    assert sum(map(len, client.detect_many("blobs", [numbered_file(1)] * 400))) == 400
    after = statistics(server, "blobs", at_least=before.inference_count + 400)
    assert after.inference_count - before.inference_count == 400
    assert after.execution_count - before.execution_count < 200


def test_masks_are_made_only_when_wanted(client, server):
    before = statistics(server, "seg_v1_masks").inference_count
    # Several, so that a count of them could not pass for the one below.
    for number in range(3):
        assert client.detect("seg", numbered_file(number), masks=False).masks is None
    assert client.detect("seg", numbered_file(3)).masks is not None
    assert statistics(server, "seg_v1_masks", at_least=before + 1).inference_count == before + 1
