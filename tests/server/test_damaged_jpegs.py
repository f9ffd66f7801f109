"""A server whose own kernels decode JPEGs goes on serving, whatever damage the files have."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice

import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from boxwright.manifest import Limits, Serving
from boxwright.pictures import admit
from boxwright.refusal import RefusalError
from tests.support.graphs import blob_detector, blob_picture
from tests.support.jpeg_files import damaged_files, encoded
from tests.support.server import arrays, picture_input, serving

pytestmark = pytest.mark.slow

LIMITS = Limits(max_image_pixels=200_000)
FILES_A_REQUEST = 16
BOX = (70, 16, 102, 48)


def files_that_reach_a_gpu(count):
    for file in damaged_files(2 * count):
        with suppress(RefusalError):
            if admit(file, LIMITS).is_plain_jpeg:
                yield file


@pytest.mark.parametrize(
    ("device", "count"), [("cpu", 1_600), pytest.param("gpu", 100_000, marks=pytest.mark.gpu)]
)
def test_damaged_files_are_answered_or_refused_and_spoil_no_other(tmp_path, monkeypatch, device, count):
    monkeypatch.setenv("BOXWRIGHT_JPEG_ENGINES", "off")
    files = list(islice(files_that_reach_a_gpu(count), count))
    sound = encoded(blob_picture(64, 128, (BOX, (0, 0, 204))), "444", 100)
    requests = [[sound, *files[at : at + FILES_A_REQUEST - 1]] for at in range(0, count, FILES_A_REQUEST - 1)]
    model = blob_detector(serving=Serving(layout="fused", device=device, limits=LIMITS))
    log = []

    def outcome(pictures):
        try:
            found = arrays(client.infer("blobs", [picture_input(pictures)], client_timeout=60))
        except InferenceServerException as error:
            return error.status()
        return tuple(found["det_boxes"][0, 0].tolist())

    with (
        serving(tmp_path, {"blobs": model}, say=log.append) as server,
        tritonclient.grpc.InferenceServerClient(server.grpc_url) as client,
        ThreadPoolExecutor(8) as threads,
    ):
        outcomes = Counter(threads.map(outcome, requests))
        assert outcome([sound]) == BOX
    assert len(files) == count
    assert set(outcomes) == {BOX, "StatusCode.INVALID_ARGUMENT"}, outcomes
    assert [line for line in log if "left out" in line or "Traceback" in line] == []
