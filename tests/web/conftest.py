import pytest

from tests.support import task_exports
from tests.support.field_graphs import with_shade_classifier
from tests.support.graphs import blob_detector
from tests.support.server import serving, with_serving
from tests.web.gateways import ODD_LABELS, relabelled, running_gateway


@pytest.fixture(scope="session")
def web_server(tmp_path_factory):
    models = {
        "boxes": with_shade_classifier(relabelled(blob_detector(), ODD_LABELS), class_ids=(0,)),
        "classes": task_exports.prepared_from(task_exports.classifier_export()),
        "masks": blob_detector(masks=True),
        "oriented": task_exports.prepared_from(task_exports.oriented_export()),
        "pose": task_exports.prepared_from(task_exports.pose_export()),
    }
    fused = {name: with_serving(model, layout="fused", max_batch=4) for name, model in models.items()}
    with serving(tmp_path_factory.mktemp("web_repo"), fused, drain=False) as running:
        yield running


@pytest.fixture(scope="session")
def gateway(web_server):
    with running_gateway(web_server.grpc_url) as running:
        yield running
