"""A model that wants more GPU memory than is free. Its decoding budget makes it so, on any card."""

import pytest

from boxwright.cuda.probe import find_gpus
from boxwright.manifest import Limits, Serving
from boxwright_tools.repository import publish
from boxwright_tools.server.supervisor import free_ports
from tests.server.serve_process import serve
from tests.support.graphs import blob_detector, blob_picture
from tests.support.programs import port_flags
from tests.support.server import infer

pytestmark = pytest.mark.gpu


def doctor_on_a_model_whose_lanes_each_take(share, repo, boxwright):
    limits = Limits(decode_budget_bytes=int(share * find_gpus()[0].memory_bytes / 1.5))
    publish(
        repo,
        "blobs",
        blob_detector(serving=Serving(layout="fused", device="gpu", max_batch=2, limits=limits)),
    )
    report = boxwright("doctor", "--repo", repo, *port_flags(*free_ports(3))).out
    return next(line for line in report.splitlines() if "GPU 0 memory" in line)


def test_it_gets_fewer_lanes_as_doctor_predicts(tmp_path, boxwright):
    finding = doctor_on_a_model_whose_lanes_each_take(0.52, tmp_path / "repo", boxwright)
    assert (finding.split()[0], "gets 1 x 2 images" in finding) == ("warning", True)
    with serve(tmp_path / "repo") as server:
        assert infer(server, "blobs", [blob_picture(8, 8)])["num_dets"].tolist() == [[0]]
    assert server.said("gets 1 x 2 images")


def test_one_that_cannot_fit_is_refused_with_both_sizes_as_doctor_predicts(tmp_path, boxwright):
    finding = doctor_on_a_model_whose_lanes_each_take(1.1, tmp_path / "repo", boxwright)
    with serve(tmp_path / "repo", wait=False) as server:
        assert server.wait() == 1
    assert finding.startswith("error")
    assert all("MiB of GPU memory and" in text for text in (finding, server.lines[-1]))
