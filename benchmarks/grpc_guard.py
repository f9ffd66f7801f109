"""Triton's CPU time for a gRPC request to a model that does nothing, by its request pool and our guard.

python benchmarks/grpc_guard.py --kilobytes 150
"""

import json
import os
import statistics
import tempfile
from collections import deque
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import grpc
import psutil
import typer
from tritonclient.grpc import service_pb2

from boxwright_tools.server import Server, running_server

CONFIG = """backend: "python" max_batch_size: 32 dynamic_batching {}
input { name: "x" data_type: TYPE_UINT8 dims: -1 }
output { name: "y" data_type: TYPE_UINT8 dims: 1 }"""
MODEL = """import numpy as np, triton_python_backend_utils as triton
class TritonPythonModel:
    def execute(self, requests):
        return [triton.InferenceResponse([triton.Tensor("y", np.zeros((1, 1), np.uint8))]) for _ in requests]
"""
# With no compiler there is no guard.
CASES = {"no guard, pool 512": ("false", 512), **{f"pool {size}": ("", size) for size in (512, 8, 0)}}


def microseconds_a_request(server: Server, request: bytes, count: int, concurrency: int) -> float:
    triton, pending = psutil.Process(server.pid), deque[grpc.Future]()
    before = sum(triton.cpu_times()[:2])
    with grpc.insecure_channel(server.grpc_url) as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        for _ in range(count):
            pending.append(infer.future(request))
            if len(pending) >= concurrency:
                pending.popleft().result()
        for call in pending:
            call.result()
    return 1e6 * (sum(triton.cpu_times()[:2]) - before) / count


def main(kilobytes: int = 150, concurrency: int = 64, count: int = 3000, rounds: int = 7) -> None:
    request = service_pb2.ModelInferRequest(model_name="idle", raw_input_contents=[bytes(1000 * kilobytes)])
    request.inputs.add(name="x", datatype="UINT8", shape=[1, 1000 * kilobytes])
    with ExitStack() as stack:
        repo = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (repo / "idle" / "1").mkdir(parents=True)
        (repo / "idle" / "config.pbtxt").write_text(CONFIG)
        (repo / "idle" / "1" / "model.py").write_text(MODEL)
        servers = {}
        for case, (compiler, pool) in CASES.items():
            with mock.patch.dict(os.environ, CC=compiler):
                options = [f"--grpc-infer-allocation-pool-size={pool}"]
                servers[case] = stack.enter_context(running_server(repo, triton_args=options, drain=False))
        times: dict[str, list[float]] = {case: [] for case in CASES}
        for _ in range(1 + rounds):
            for case, server in servers.items():
                times[case].append(
                    microseconds_a_request(server, request.SerializeToString(), count, concurrency)
                )
    for case, (_warm_up, *each) in times.items():
        spread = {"median_us": statistics.median(each), "least_us": min(each), "most_us": max(each)}
        print(json.dumps({"case": case} | {name: round(value) for name, value in spread.items()}))


if __name__ == "__main__":
    typer.run(main)
