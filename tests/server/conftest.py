import pytest

from boxwright.manifest import Serving
from tests.support.graphs import blob_detector, known_detector
from tests.support.server import serving

# The first two overlap with an IoU of 0.6.
OVERLAPPING = [[0, 0, 20, 20, 0.9, 0], [5, 0, 25, 20, 0.85, 0], [40, 40, 60, 60, 0.3, 1]]
AWKWARD_LABELS = ('say "hi"\n}\nbackend: "python"', "行人 🚶", "back\\slash")


@pytest.fixture(scope="session")
def shared_repo(tmp_path_factory):
    return tmp_path_factory.mktemp("shared repo")


@pytest.fixture(scope="session")
def shared_server(shared_repo):
    """Models `blobs_LAYOUT`, with masks, and `known_LAYOUT`. Requests sent together mostly share a batch."""
    models = {}
    for layout in ("ensemble", "fused"):
        settings = Serving(layout=layout, max_batch=8, queue_delay_us=15_000)
        models[f"blobs_{layout}"] = blob_detector(masks=True, serving=settings)
        models[f"known_{layout}"] = known_detector(OVERLAPPING, labels=AWKWARD_LABELS, serving=settings)
    one_waiting = Serving(layout="fused", max_batch=1, max_queue=1)
    models["short_queue"] = blob_detector(serving=one_waiting)
    with serving(shared_repo, models) as server:
        yield server
