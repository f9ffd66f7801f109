import os
import shlex

import pytest

from boxwright_client.errors import BoxwrightError
from boxwright_tools.measuring import perf_analyzer as driver
from boxwright_tools.measuring.perf_analyzer import Load, Measurement, measure, read_report, write_input
from boxwright_tools.measuring.workload import read_pictures

REPORT = """\
Request concurrency: 16
  Pass [1] throughput: 100.5 infer/sec. Avg latency: 24995 usec (std 12342 usec).
  Pass [2] throughput: 1.2e+03 infer/sec. Avg latency: 24513 usec (std 14514 usec).
  Pass [3] throughput: 1000 infer/sec. Avg latency: 28573 usec (std 11376 usec).
  Client:
    p50 latency: 24000 usec
    p99 latency: 62500 usec
  Server:
    Inference count: 960
    Execution count: 960
    Successful request count: 960
    Avg request latency: 9055 usec (overhead 27 usec + queue 4312 usec + compute 4716 usec)

  Composing models:
  yolo_v1_engine, version: 1
      Inference count: 960
      Execution count: 120
      Successful request count: 960
      Avg request latency: 5003 usec (overhead 3 usec + queue 4000 usec + compute input 100 usec + \
compute infer 800 usec + compute output 100 usec)
  yolo_v1_preprocess, version: 1
      Inference count: 960
      Execution count: 480
      Successful request count: 960
      Avg request latency: 2503 usec (overhead 3 usec + queue 500 usec + compute 2000 usec)
Inferences/Second vs. Client Average Batch Latency
"""


@pytest.fixture
def input_file(photos, tmp_path):
    return write_input(read_pictures(photos), tmp_path / "input.json")


def test_the_first_window_is_left_out_and_the_batch_is_the_engines():
    server_ms = {"queue": 4.5, "engine": 1, "preprocess": 2}
    assert read_report(REPORT) == Measurement(16, 1100, 24, 62.5, 8, server_ms)


def test_many_requests_in_flight_are_batched(server, input_file):
    found = measure(Load(server.grpc_url, "fused", input_file, concurrency=24, seconds=0.9))
    assert found.concurrency == 24
    assert found.mean_batch > 1
    assert list(found.server_ms) == ["queue", "compute"]


def test_parameters_reach_the_server_and_its_refusal_is_passed_on(server, input_file):
    load = Load(server.grpc_url, "fused", input_file, seconds=0.5, parameters={"max_detections": 1234})
    with pytest.raises(BoxwrightError, match=r"max_detections must be .* not 1234"):
        measure(load)


def test_a_parameter_may_be_text(server, input_file):
    load = Load(server.grpc_url, "fused", input_file, seconds=0.5, parameters={"classes": "red,grey cat"})
    with pytest.raises(BoxwrightError, match="no label 'grey cat'"):
        measure(load)


def test_a_fraction_is_refused_rather_than_dropped(perf_analyzer, input_file):
    with pytest.raises(BoxwrightError, match="score_threshold"):
        driver.command_line(Load("unused", "fused", input_file, parameters={"score_threshold": 0.5}))


@pytest.mark.parametrize(("reports_first", "runs"), [(False, 2), (True, 1)])
def test_a_hang_is_cut_short_and_tried_again_only_without_a_report(
    tmp_path, monkeypatch, reports_first, runs
):
    runs_file = tmp_path / "runs"
    report = f"printf %s {shlex.quote(REPORT)}"
    program = tmp_path / "perf_analyzer"
    condition = "true" if reports_first else f"[ -e {runs_file} ]"
    program.write_text(f"#!/bin/sh\n{condition} && {report}\necho >> {runs_file}\nexec sleep 600\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(driver, "_OVERHEAD_SECONDS", 0)
    assert measure(Load("unused", "yolo", tmp_path, seconds=0.6)).images_per_second == 1100
    assert len(runs_file.read_text()) == runs
