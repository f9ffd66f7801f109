import socket

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from boxwright.manifest import Serving
from boxwright_client.errors import BoxwrightError
from boxwright_tools.cli import make_app
from boxwright_tools.measuring import tuner, workload
from boxwright_tools.repository import current_version, open_model, publish
from tests.support.graphs import blob_detector

# A lone request waits out the whole delay, so that any setting without it is many times faster.
SLOW = Serving(layout="fused", max_batch=8, queue_delay_us=200_000)


@pytest.fixture
def repo(tmp_path):
    publish(tmp_path / "repo", "blobs", blob_detector(serving=SLOW))
    return tmp_path / "repo"


@pytest.fixture
def tune(perf_analyzer, repo, photos, monkeypatch):
    monkeypatch.setattr(workload, "_MOST_CONCURRENCY", 1)

    def run(*options):
        words = ["tune", "blobs", "--images", photos, "--repo", repo, "--seconds", 0.6, *options]
        return CliRunner().invoke(make_app(), list(map(str, words)), catch_exceptions=False)

    return run


def test_the_winner_is_written_as_a_new_version(tune, repo, tmp_path, monkeypatch):
    # Each trial starts a server, so the space is cut down to the one change that matters here.
    monkeypatch.setattr(
        tuner.SearchSpace, "neighbours", lambda _, serving: [replace(serving, queue_delay_us=0)]
    )
    printed = tune("--max-p99-ms", 5000, "--plot", tmp_path / "plot.svg").stdout

    assert "Wrote version 2 of blobs" in printed
    rows = [line for line in printed.splitlines() if line.startswith("| fused")]
    assert ["winner" in row for row in rows] == [False, True]
    written = open_model(repo, "blobs")
    assert written.manifest.serving == Serving(layout="fused", max_batch=8, instances={"fused": 1})
    assert written.graphs == blob_detector().graphs
    assert "<svg" in (tmp_path / "plot.svg").read_text()


def test_nothing_is_written_when_the_time_is_up_and_no_setting_keeps_to_the_limit(tune, repo):
    with pytest.raises(BoxwrightError, match=r"no setting kept p99 within 100 ms \(the lowest was \d"):
        tune("--max-p99-ms", 100, "--budget-seconds", 0.01)
    assert current_version(repo, "blobs") == 1


@pytest.mark.parametrize("flag", ["--http-port", "--grpc-port", "--metrics-port"])
def test_the_trials_servers_take_the_ports_given(tune, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(BoxwrightError, match=f":{port}: Address already in use.* change {flag}$"):
            tune(flag, port)


@pytest.mark.parametrize(
    "options", [("--max-p99-ms", "0"), ("--max-p99-ms", "nan"), ("--budget-seconds", "-1")]
)
def test_a_limit_must_be_positive(tune, options):
    assert tune(*options).exit_code == 2
