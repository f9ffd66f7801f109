import pytest

from tests.cameras.shop import Visitor
from tests.video.cameras import relay


@pytest.fixture
def camera(tmp_path):
    """RTSP, with B-frames and a password. Its `scene` is a `Visitor`."""
    with relay(tmp_path) as camera_of, camera_of("rtsp", b_frames=2) as made:
        made.scene = Visitor()
        yield made
