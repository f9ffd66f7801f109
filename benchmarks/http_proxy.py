"""What the proxy of `serve` costs: perf_analyzer over HTTP, through it and straight to Triton in turn.

python benchmarks/http_proxy.py yolo --repo model_repository --images DIR
"""

import json
import shlex
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import psutil
import typer

from boxwright_tools.cli.server_flags import DEFAULT_REPO, Repo
from boxwright_tools.measuring.perf_analyzer import find_perf_analyzer, write_input
from boxwright_tools.measuring.workload import read_pictures
from boxwright_tools.server import running_server
from boxwright_tools.server.plain_command import plain_command
from boxwright_tools.server.proxy import main as proxy_main
from boxwright_tools.server.settings import LOOPBACK, Settings
from boxwright_tools.server.supervisor import free_ports

PICTURES = 50


@contextmanager
def _plain_triton(repo: Path) -> Iterator[str]:
    """Its HTTP address. Under `serve`, only the proxy can reach Triton's."""
    http, grpc, metrics = free_ports(3)
    settings = Settings(repo, LOOPBACK, http, grpc, metrics)
    with subprocess.Popen(shlex.split(plain_command(settings)), stdout=subprocess.DEVNULL) as triton:
        try:
            while triton.poll() is None:
                with suppress(OSError), socket.create_connection(settings.endpoints["http"]):
                    break
                time.sleep(0.2)
            yield settings.url("http")
        finally:
            triton.terminate()


def main(
    name: str,
    images: Annotated[Path, typer.Option()],
    repo: Repo = DEFAULT_REPO,
    concurrency: int = 8,
    rounds: int = 5,
    window_ms: Annotated[int, typer.Option(help="A measurement has three windows.")] = 2000,
) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        running_server(repo, drain=False) as server,
        _plain_triton(repo) as direct_url,
    ):
        inputs = write_input(read_pictures(images)[:PICTURES], Path(folder, "input.json"))
        urls = {"direct": direct_url, "proxy": server.http_url}
        proxies = [child for child in psutil.Process().children() if proxy_main.__name__ in child.cmdline()]

        def rate(url: str) -> float:
            command = [find_perf_analyzer(), "-m", name, "-i", "http", "-u", url, "--input-data", str(inputs)]
            command += ["--concurrency-range", str(concurrency), "-p", str(window_ms), "-s", "999"]
            report = subprocess.run(command, check=True, capture_output=True, text=True, timeout=300).stdout
            return float(report.partition("Throughput: ")[2].split()[0])

        rate(urls["proxy"])
        rates = [{way: rate(url) for way, url in urls.items()} for _ in range(rounds)]
        report = {
            "requests_per_second": rates,
            "median_share": round(statistics.median(each["proxy"] / each["direct"] for each in rates), 3),
            "proxy_pss_mib": [proxy.memory_full_info().pss >> 20 for proxy in proxies],
        }
    print(json.dumps(report))


if __name__ == "__main__":
    typer.run(main)
