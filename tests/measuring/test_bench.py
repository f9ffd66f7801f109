import json
import shutil
import socket
import subprocess

import pytest
from typer.testing import CliRunner

from boxwright_client.errors import BoxwrightError, ModelNotFoundError, ServerUnavailableError
from boxwright_tools.cli import make_app
from boxwright_tools.measuring.server_metrics import (
    mean_batch,
    parse_metrics,
    stage_ms_per_image,
    with_queued_time,
)
from boxwright_tools.measuring.workload import read_pictures


@pytest.fixture
def bench(server, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("BOXWRIGHT_CACHE_DIR", str(tmp_path / "a cache"))

    def run(name, *options):
        url = [] if "--url" in options else ["--url", server.grpc_url]
        words = ["bench", name, "--images", photos, *url, "--seconds", 0.6, *options]
        return CliRunner().invoke(make_app(), list(map(str, words)), catch_exceptions=False)

    return run


def test_json_has_every_figure_and_a_command_that_runs_unedited(bench, server, tmp_path):
    options = ["--concurrency", "4, 1", "--metrics-url", server.metrics_url, "--plot", tmp_path / "plot.PNG"]
    report = json.loads(bench("ensemble", "--json", *options).stdout)

    assert report["images"] == 3
    assert [point["concurrency"] for point in report["points"]] == [1, 4]
    for point in report["points"]:
        assert point["images_per_second"] > 0
        assert 0 < point["p50_ms"] <= point["p99_ms"]
        assert list(point["server_ms"]) == ["queue", "engine", "postprocess", "preprocess"]
    assert set(report["points"][1]["stage_ms"]) == {"decode", "letterbox", "network", "select"}
    assert (tmp_path / "plot.PNG").read_bytes().startswith(b"\x89PNG")
    again = subprocess.run(report["command"], shell=True, cwd="/", capture_output=True, text=True, timeout=60)
    assert again.returncode == 0
    assert "p99 latency" in again.stdout


def test_the_table_needs_no_metrics_and_http_can_be_measured(bench, server):
    options = ["--concurrency", "2", "--url", f"http://{server.http_url}"]
    heading, _, row, *rest = bench("fused", *options).stdout.splitlines()
    cells = dict(zip(heading.replace(" ", "").split("|"), row.replace(" ", "").split("|"), strict=True))
    assert cells["Concurrency"] == "2"
    assert float(cells["Images/s"].replace(",", "")) > 0
    assert f"perf_analyzer -m fused -i http -u {server.http_url} " in rest[-1]


@pytest.mark.parametrize("concurrency", ["", "0", "1:8", "2.5", "1000000"])
def test_a_bad_concurrency_is_wrong_usage(bench, concurrency):
    assert bench("fused", "--concurrency", concurrency).exit_code == 2


def test_an_unknown_model_is_named(bench):
    with pytest.raises(ModelNotFoundError, match="nothing"):
        bench("nothing")


def test_a_plot_that_cannot_be_written_is_refused(bench, tmp_path):
    with pytest.raises(BoxwrightError, match="must end in"):
        bench("fused", "--plot", tmp_path / "plot.txt")
    with pytest.raises(BoxwrightError, match="no folder"):
        bench("fused", "--plot", tmp_path / "missing" / "plot.png")


@pytest.mark.parametrize(
    ("flag", "error"), [("--url", ServerUnavailableError), ("--metrics-url", BoxwrightError)]
)
def test_an_address_that_does_not_answer_is_named(bench, flag, error):
    with socket.socket() as unanswering:
        unanswering.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unanswering.getsockname()[1]}"
        with pytest.raises(error, match=address):
            bench("fused", flag, address)


def test_files_that_cannot_be_decoded_are_left_out_by_name(photos, tmp_path, capsys):
    (tmp_path / "broken.jpg").write_text("not a picture")
    with pytest.raises(BoxwrightError, match="no image that can be decoded"):
        read_pictures(tmp_path)
    shutil.copy(photos / "a.jpg", tmp_path)
    assert read_pictures(tmp_path) == [(photos / "a.jpg").read_bytes()]
    assert "broken.jpg" in capsys.readouterr().err


def test_stage_times_are_of_one_model_and_one_interval():
    def reading(images, seconds):
        text = (
            f'boxwright_images_total{{model="yolo"}} {images}\n'
            f'boxwright_images_total{{model="yolo2"}} {7 * images}\n'
            f'boxwright_stage_seconds_total{{model="yolo",stage="decode"}} {seconds}\n'
            f'boxwright_stage_seconds_total{{model="yolo2",stage="network"}} {seconds}\n'
            f'boxwright_batch_size_count{{model="yolo"}} {images / 4}\n'
            'nv_gpu_memory_used_bytes{gpu_uuid="GPU-1"} 1048576\n'
            'nv_gpu_memory_used_bytes{gpu_uuid="GPU-2"} 2.097152e+06\n'
        )
        return parse_metrics(text, "yolo")

    assert stage_ms_per_image(reading(100, 1), reading(600, 2)) == {"decode": 2}
    assert stage_ms_per_image(reading(100, 1), reading(100, 1)) == {}
    assert [mean_batch(reading(100, 1), reading(images, 2)) for images in (600, 100)] == [4, None]
    assert reading(0, 0).gpu_memory_mib == 3


def test_time_in_the_backends_own_queue_is_added_to_tritons():
    def reading(**totals):
        lines = (f'boxwright_{name}_total{{model="yolo"}} {total}' for name, total in totals.items())
        return parse_metrics(
            "\n".join([*lines, 'boxwright_queue_microseconds_total{model="other"} 9']), "yolo"
        )

    before = reading(images=10, queue_microseconds=1000)
    after = reading(images=20, queue_microseconds=51_000, queued_work_microseconds="2e+04")
    assert with_queued_time({"queue": 1, "compute": 1}, before, after) == {"queue": 6, "compute": 3}
    steps = {"queue": 0, "engine": 1, "preprocess": 1}
    assert with_queued_time(steps, before, after) == {"queue": 5, "engine": 1, "preprocess": 3}
    assert with_queued_time(steps, after, after) == steps
