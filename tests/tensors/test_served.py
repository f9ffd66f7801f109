"""`--tensors` models on a real server, called with the stock Triton client."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from boxwright_tools.building import BuildOptions, build_model
from boxwright_tools.building.source_options import SourceOptions
from boxwright_tools.server.supervisor import running_server
from tests.support.server import statistics
from tests.tensors.models import call, save

GRAPHS = (
    """rows (float[b,n] x, int64[b] k) => (float[b,n] doubled, int64[b] negated) {
        doubled = Add(x, x)
        negated = Neg(k)
    }""",
    """above (float[n] x, float limit) => (float[m] kept, float total) {
        high = Greater(x, limit)
        kept = Compress(x, high)
        total = ReduceSum<keepdims=0>(kept)
    }""",
    "words (string[b,2] text) => (string[b,2] same) { same = Identity(text) }",
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tensors")
    options = BuildOptions(source=SourceOptions(tensors=True), device="cpu", queue={"queue_delay_us": 50_000})
    for path in (save(folder, text) for text in GRAPHS):
        build_model(str(path), path.stem, folder / "repo", options)
    with running_server(folder / "repo", drain=False) as running:
        yield running


def test_concurrent_requests_share_batches_and_get_their_own_rows(server):
    def ask(number):
        rows = 1 + number % 2
        x, k = np.full((rows, 5), number, np.float32), np.full((rows, 1), number)
        reply = call(server, "rows", x=x, k=k)
        return np.array_equal(reply["doubled"], 2 * x) and np.array_equal(reply["negated"], -k)

    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(ask, range(32)))
    assert statistics(server, "rows", at_least=48).execution_count < 32


def test_outputs_with_no_batch_axis_equal_their_solo_results(server):
    def kept(count):
        x = np.arange(60, dtype=np.float32)
        reply = call(server, "above", x=x, limit=np.array([59 - count], np.float32))
        return reply["kept"].tolist(), reply["total"].tolist()

    counts = [0, 1, 50] * 4
    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(kept, counts))
    assert replies == [(list(range(60 - count, 60)), [sum(range(60 - count, 60))]) for count in counts]


def test_text_passes_through(server):
    text = np.array([[b"cat", "猫".encode()]], dtype=object)
    assert call(server, "words", text=text)["same"].tolist() == text.tolist()


def test_a_wrong_type_is_refused_by_name(server):
    with pytest.raises(InferenceServerException, match="'x'") as refusal:
        call(server, "rows", x=np.zeros((1, 5), np.float64), k=np.zeros((1, 1), np.int64))
    assert refusal.value.status() == "StatusCode.INVALID_ARGUMENT"
