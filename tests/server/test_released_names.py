"""The tensors, parameters and metrics that clients and dashboards know by name."""

import re
from contextlib import closing
from http.client import HTTPConnection

import pytest
import tritonclient.grpc

from tests.released.interface import SNAPSHOT
from tests.support.graphs import blob_picture
from tests.support.server import infer
from tests.support.waiting import wait_until

PICTURE = blob_picture(64, 64, ((16, 8, 48, 40), (255, 0, 0)))

pytestmark = pytest.mark.parametrize("model", ["blobs_ensemble", "blobs_fused"])


def series_of(server, model):
    """As the snapshot writes them: each metric's name, alone and with each of its labels."""
    with closing(HTTPConnection(server.metrics_url)) as connection:
        connection.request("GET", "/metrics")
        page = connection.getresponse().read().decode()
    found = set()
    for name, labels in re.findall(r"^(\w+){(.*)} ", page, re.MULTILINE):
        labels = labels.replace('"', "").split(",")
        if f"model={model}" in labels:
            found.update([name], (f"{name}{{{label}}}" for label in labels))
    return found


@pytest.mark.parametrize("side", ["inputs", "outputs"])
def test_tensors_keep_their_names_types_and_shapes(shared_server, model, side):
    with tritonclient.grpc.InferenceServerClient(shared_server.grpc_url) as client:
        tensors = getattr(client.get_model_metadata(model), side)
    assert set(SNAPSHOT[side]) <= {f"{each.name} {each.datatype} {list(each.shape)}" for each in tensors}


def test_request_parameters_keep_their_names(shared_server, model):
    assert infer(shared_server, model, [PICTURE], **SNAPSHOT["parameters"])["num_dets"].tolist() == [[1]]


def test_metrics_keep_their_names_and_labels(shared_server, model):
    infer(shared_server, model, [PICTURE])
    try:
        wait_until(lambda: set(SNAPSHOT["metrics"]) <= series_of(shared_server, model), timeout_s=10)
    finally:
        assert set(SNAPSHOT["metrics"]) - series_of(shared_server, model) == set()
