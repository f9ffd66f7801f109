"""What `boxwright web` costs: its own CPU time for each request, and its memory as the requests go by.

python benchmarks/web_gateway.py yolo --repo model_repository --images DIR
"""

import base64
import itertools
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import psutil
import typer
import urllib3

from boxwright_tools.cli.server_flags import DEFAULT_REPO, Repo
from boxwright_tools.measuring.workload import read_pictures
from boxwright_tools.server import running_server
from boxwright_tools.server.supervisor import free_ports

PICTURES = 50
START_S = 60
# Each gives a picture's body and its type.
ENCODINGS: dict[str, Callable[[bytes], tuple[bytes, str]]] = {
    "multipart": lambda data: urllib3.encode_multipart_formdata({"image": ("picture.jpg", data)}),
    "raw": lambda data: (data, "image/jpeg"),
    "base64": lambda data: (
        json.dumps({"image": base64.b64encode(data).decode()}).encode(),
        "application/json",
    ),
}


@contextmanager
def gateway(url: str, connections: int) -> Iterator[tuple[psutil.Process, urllib3.HTTPConnectionPool]]:
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "boxwright_tools", "web", f"--url={url}", f"--port={port}"]
    with (
        subprocess.Popen(command) as process,
        urllib3.HTTPConnectionPool("127.0.0.1", port, maxsize=connections) as pool,
    ):
        try:
            pool.request("GET", "/health", retries=urllib3.Retry(START_S, backoff_factor=1, backoff_max=1))
            yield psutil.Process(process.pid), pool
        finally:
            process.terminate()


def main(
    name: str,
    images: Annotated[Path, typer.Option()],
    repo: Repo = DEFAULT_REPO,
    concurrency: int = 32,
    rounds: Annotated[int, typer.Option(help="Each tries every kind of body. One more warms up.")] = 5,
    requests: Annotated[int, typer.Option(help="For each kind of body in each round.")] = 200,
) -> None:
    pictures = read_pictures(images)[:PICTURES]
    bodies = {kind: list(map(encode, pictures)) for kind, encode in ENCODINGS.items()}
    with (
        running_server(repo, drain=False) as server,
        gateway(server.grpc_url, concurrency) as (process, pool),
        ThreadPoolExecutor(concurrency) as callers,
    ):

        def objects_in(body: tuple[bytes, str]) -> int:
            reply = pool.request("POST", f"/detect/{name}", body[0], headers={"Content-Type": body[1]})
            if reply.status != 200:
                raise RuntimeError(reply.data.decode())
            return len(reply.json()["detections"])

        def measure(kind: str) -> dict[str, float]:
            cpu_s, started = sum(process.cpu_times()[:2]), time.monotonic()
            objects = sum(callers.map(objects_in, itertools.islice(itertools.cycle(bodies[kind]), requests)))
            return {
                "cpu_ms": round(1000 * (sum(process.cpu_times()[:2]) - cpu_s) / requests, 2),
                "rss_mib": round(process.memory_info().rss / 2**20, 1),
                "requests_per_second": round(requests / (time.monotonic() - started), 1),
                "objects": round(objects / requests, 1),
            }

        _, *measured = [{kind: measure(kind) for kind in bodies} for _ in range(1 + rounds)]
    report = {
        kind: {figure: [each[kind][figure] for each in measured] for figure in measured[0][kind]}
        for kind in bodies
    }
    print(json.dumps({"picture_kb": round(sum(map(len, pictures)) / len(pictures) / 1000), **report}))


if __name__ == "__main__":
    typer.run(main)
