"""The model served on the CPU, against a bare loop of OpenCV and ONNX Runtime."""

import itertools
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from boxwright_tools.measuring.perf_analyzer import Load, Measurement, measure
from comparison import freed_memory, usual_steps
from comparison.builds import SIDE, at_one_size
from comparison.names import STOCK_INPUT
from comparison.servers import serving
from comparison.study import CORES, Setting, Study

MODELS = ("cpu-ensemble", "cpu-fused")


def cpu_line(study: Study) -> None:
    freed_memory.keep_in_this_process()
    with serving({name: study.launch(name) for name in MODELS}) as servers:
        runs = {"cpu-bare-loop": partial(_bare_loop, _session(study.source), study.pictures, study.seconds)}
        for name, server in servers.items():
            trial = partial(_served, server.grpc_url, name, study.input_file)
            runs[name] = partial(trial, study.search(name, {"concurrency": [1, 2, 4]}, trial), study.seconds)
        study.in_turns(runs)


def _served(url: str, model: str, input_file: Path, setting: Setting, seconds: float) -> Measurement:
    return measure(Load(url, model, input_file, setting["concurrency"], seconds))


def _session(graph: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES  # its own count goes by the host, not by the container
    return onnxruntime.InferenceSession(
        at_one_size(graph).SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def _bare_loop(
    session: onnxruntime.InferenceSession, pictures: Sequence[bytes], seconds: float
) -> Measurement:
    ends: list[float] = []  # the first picture is a warm-up
    for picture in itertools.cycle(pictures):
        tensor, size = usual_steps.preprocess(picture, SIDE)
        usual_steps.postprocess(session.run(None, {STOCK_INPUT: tensor})[0], size, SIDE)
        ends.append(time.perf_counter())
        if ends[-1] - ends[0] >= seconds:
            break
    p50, p99 = np.percentile(1000 * np.diff(ends), [50, 99]).tolist()
    return Measurement(1, (len(ends) - 1) / (ends[-1] - ends[0]), p50, p99, mean_batch=1)
