import pytest

from boxwright.manifest import BuilderOptions, Serving
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.precision.tensorrt_support import check_request
from tests.support.graphs import blob_detector, known_detector


def test_fp8_is_refused_for_orin_and_the_precision_that_it_suggests_is_not():
    manifest = blob_detector(serving=Serving(layout="fused", device="gpu", target="jetson")).manifest
    with pytest.raises(BoxwrightError, match=r"Orin has 8\.7: use int8"):
        check_request(manifest, BuilderOptions(), "fp8")
    check_request(manifest, BuilderOptions(), "int8")


def test_int8_is_not_suggested_for_a_head_that_needs_no_nms():
    """JetPack 6's TensorRT cannot build it."""
    jetson = Serving(layout="fused", device="gpu", target="jetson")
    manifest = known_detector([[0, 0, 9, 9, 0.9, 0]], nms=False, serving=jetson).manifest
    with pytest.raises(BoxwrightError, match=r"Orin has 8\.7: use fp16"):
        check_request(manifest, BuilderOptions(), "fp8")
