"""`boxwright web` under load, from callers that each keep one connection and one upload in flight."""

import asyncio
import base64
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import cycle
from typing import Any

import psutil
import urllib3
import uvloop

from benchmarks.servers import Served
from benchmarks.study import Study
from boxwright_tools.server.supervisor import free_ports

_CALLERS, _PICTURES, _START_S = 32, 50, 60
_LENGTH = re.compile(rb"content-length: (\d+)")
# Each gives a picture's body and its type.
_ENCODINGS: dict[str, Callable[[bytes], tuple[bytes, str]]] = {
    "form": lambda data: urllib3.encode_multipart_formdata({"image": ("picture.jpg", data)}),
    "raw": lambda data: (data, "image/jpeg"),
    "base64": lambda data: (
        json.dumps({"image": base64.b64encode(data).decode()}).encode(),
        "application/json",
    ),
}


def uploads(
    study: Study, server: Served, encoding: str = "form", query: str = "", flags: tuple[str, ...] = ()
) -> dict[str, Any]:
    """The requests are ready-made and the answers are not parsed, so that the callers are not the limit."""
    requests = cycle(
        f"POST /detect/{server.model}{query} HTTP/1.1\r\nHost: localhost\r\nContent-Type: {kind}\r\n"
        f"Content-Length: {len(body)}\r\n\r\n".encode()
        + body
        for body, kind in map(_ENCODINGS[encoding], study.pictures[:_PICTURES])
    )
    with _running_gateway(server.grpc_url, flags) as (port, processes):
        return uvloop.run(_under_load(port, requests, processes, study.seconds))


async def _under_load(
    port: int, requests: Iterator[bytes], processes: list[psutil.Process], seconds: float
) -> dict[str, Any]:
    answers, is_over, answered = 0, False, asyncio.Event()

    async def call() -> None:
        nonlocal answers
        reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 20)
        with closing(writer):
            while not is_over:
                writer.write(next(requests))
                head = await reader.readuntil(b"\r\n\r\n")
                body = await reader.readexactly(int(_LENGTH.findall(head)[0]))
                if not head.startswith(b"HTTP/1.1 200"):
                    raise RuntimeError(body.decode())
                answers += 1
                answered.set()

    async def totals_after(pause_s: float) -> tuple[float, ...]:
        await asyncio.sleep(pause_s)
        answered.clear()
        await answered.wait()
        gateway_s = sum(sum(process.cpu_times()[:2]) for process in processes)
        return answers, time.monotonic(), gateway_s, time.process_time()

    async def measure() -> list[float]:
        nonlocal is_over
        warm, last = await totals_after(seconds / 3), await totals_after(2 * seconds / 3)
        is_over = True
        return [after - before for before, after in zip(warm, last, strict=True)]

    measuring = asyncio.create_task(measure())
    await asyncio.gather(*(call() for _ in range(_CALLERS)))
    count, wall_s, gateway_s, callers_s = await measuring
    return {
        "images_per_second": round(count / wall_s, 1),
        "gateway_cpu_ms_per_image": round(1000 * gateway_s / count, 3),
        "client_cpu_ms_per_image": round(1000 * callers_s / count, 3),
        "rss_mb": [round(process.memory_info().rss / 1e6) for process in processes],
    }


@contextmanager
def _running_gateway(url: str, flags: tuple[str, ...]) -> Iterator[tuple[int, list[psutil.Process]]]:
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "boxwright_tools", "web", f"--url={url}", f"--port={port}", *flags]
    with subprocess.Popen(command) as process:
        try:
            patience = urllib3.Retry(10 * _START_S, backoff_factor=0.1, backoff_max=0.1)
            urllib3.request("GET", f"http://127.0.0.1:{port}/health", retries=patience, timeout=_START_S)
            first = psutil.Process(process.pid)
            yield port, [first, *first.children()]
        finally:
            process.terminate()
