"""What is measured of Boxwright alone: 1080p, a low threshold, accuracy, and a runner's return."""

import time
from collections.abc import Mapping
from functools import partial

from boxwright_client import Client
from boxwright_client.contract import SCORED_DETECTIONS, Thresholds
from boxwright_tools import evaluation
from boxwright_tools.evaluation.served_model import score_served
from boxwright_tools.measuring.perf_analyzer import Load, measure, write_input
from comparison.client_processes import AtThreshold, client_processes
from comparison.servers import Served
from comparison.study import REPEATS, Study

# Each sends about 2,000 requests a second.
_CLIENT_PROCESSES = 4


def on_1080p(study: Study, servers: Mapping[str, Served]) -> None:
    input_file = write_input(study.pictures_1080p, study.scratch / "1080p.json")
    load = Load(servers["fused"].grpc_url, "fused", input_file, study.loads[-1], study.seconds)
    study.in_turns({"fused-1080p": partial(measure, load)})


def at_low_score(study: Study, servers: Mapping[str, Served]) -> None:
    """perf_analyzer cannot send a fraction, so Python clients do. Their CPU use counts against us."""
    processes = min(_CLIENT_PROCESSES, study.loads[-1])
    in_flight = study.loads[-1] // processes
    job = AtThreshold(servers["fused"].grpc_url, "fused", evaluation.SCORE_THRESHOLD, in_flight)
    with client_processes(study.pictures, processes) as run:
        study.record_runs("fused-low-score", [run(job, processes, study.seconds) for _ in range(REPEATS)])


def restart(study: Study, servers: Mapping[str, Served]) -> None:
    """From killing the default layout's runner to the next answer, for a client with default settings."""
    server = servers["ensemble"]
    (runner,) = (process for process in server.family() if "boxwright.runner" in process.cmdline())
    with Client(server.grpc_url) as client:
        client.detect(server.model, study.pictures[0])
        started = time.monotonic()
        runner.kill()
        client.detect(server.model, study.pictures[0])
    study.record("ensemble", restart_seconds=round(time.monotonic() - started, 1))


def accuracy(study: Study, servers: Mapping[str, Served]) -> None:
    """Of every Boxwright that is being served."""
    if study.annotations is None:
        return
    for name, server in servers.items():
        if name.endswith(("ensemble", "fused", "engines")):
            with Client(server.grpc_url) as client:
                thresholds = Thresholds(evaluation.SCORE_THRESHOLD, max_detections=SCORED_DETECTIONS)
                scores = score_served(client, server.model, study.images, study.annotations, thresholds)
            study.record(name, ap=round(scores["box"]["ap"], 4))
