"""A fused model with a hub, on the real server."""

import signal

import pytest

from boxwright.manifest import Limits, Serving
from boxwright_tools.measuring.server_metrics import read_metrics
from boxwright_tools.repository import publish
from tests.server.serve_process import serve
from tests.server.test_faults import assert_recovers, is_gone
from tests.server.traffic import Load, make_case, send_all
from tests.support.graphs import blob_detector, blob_picture
from tests.support.server import infer
from tests.support.waiting import wait_until

CASES = [make_case("blobs", number, bad_share=0.1, mask_share=0.3) for number in range(128)]
# One request of this many pictures goes to the hub, whichever worker gets it.
FULL_BATCH = [blob_picture(64, 64, ((left, 8, left + 16, 40), (255, 0, 0))) for left in range(8)]


def publish_with_hub(repo, device="cpu", **limits):
    serving = Serving(
        layout="fused", device=device, max_batch=8, instances={"fused": 3}, lanes=2, limits=Limits(**limits)
    )
    return publish(repo, "blobs", blob_detector(masks=True, serving=serving))


def hubs(server):
    return [hub for worker in server.triton().children() for hub in worker.children()]


def check_a_full_batch(server):
    assert infer(server, "blobs", FULL_BATCH)["det_boxes"][:, 0, 0].tolist() == list(range(8))


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_answers_are_right_under_any_load_and_after_the_hub_is_killed(tmp_path, device):
    publish_with_hub(tmp_path, device)
    with serve(tmp_path) as server:
        check_a_full_batch(server)
        wait_until(lambda: read_metrics(server.metrics_url, "blobs").stage_seconds.get("network", 0) > 0)
        for in_flight in (1, 4, 64):
            assert send_all(server.grpc_url, CASES, 256, in_flight) == {"right": 256}
        (hub,) = hubs(server)
        assert_recovers(server, "blobs", hub.kill)
        check_a_full_batch(server)
        (hub,) = hubs(server)
    assert is_gone(hub)


def test_a_new_version_takes_over_with_its_own_hub_and_loses_nothing(tmp_path):
    publish_with_hub(tmp_path)
    with serve(tmp_path) as server:
        (old,) = hubs(server)
        with Load(server.grpc_url, "blobs", clients=8) as load:
            load.wait_for_right_answers(version="1")
            load.wait_for_right_answers(version=str(publish_with_hub(tmp_path)))
            wait_until(lambda: is_gone(old))
            check_a_full_batch(server)
        assert set(load.verdicts) == {"right"}
        assert len(hubs(server)) == 1


@pytest.mark.slow
def test_a_hub_that_hangs_is_replaced(tmp_path):
    publish_with_hub(tmp_path, max_batch_seconds=3)
    with serve(tmp_path) as server:
        (hub,) = hubs(server)
        assert_recovers(server, "blobs", lambda: hub.send_signal(signal.SIGSTOP))
        assert is_gone(hub)
