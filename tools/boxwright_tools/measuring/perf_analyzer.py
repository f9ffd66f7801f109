"""Drive NVIDIA's perf_analyzer for a fixed time, and read its report."""

import base64
import json
import os
import re
import shutil
import struct
import subprocess
import sysconfig
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean

from boxwright_client import contract
from boxwright_client.errors import BoxwrightError
from boxwright_client.server_urls import without_login
from boxwright_tools.console import log
from boxwright_tools.outputs import write_whole
from boxwright_tools.server.memory_needs import GLIBC_TUNABLES

# perf_analyzer always measures three windows, and sleeps 1.2 times the interval for each.
_WINDOWS = 3
_WINDOW_STRETCH = 1.2
# It stops once three windows agree to within this. So large a spread makes it stop after the first three.
_ANY_SPREAD_PERCENT = 1_000_000
# Six threads share a connection. One connection alone limits a GPU's worth of JPEGs.
_MOST_THREADS = 16
# It holds copies of every request until the window ends. This has glibc keep that memory for the next.
_KEEP_FREED_MEMORY = f"GLIBC_TUNABLES={GLIBC_TUNABLES}"
# gRPC's own resolver asks DNS even about localhost, so on a machine with no network connections come late.
_SYSTEM_RESOLVER = "GRPC_DNS_RESOLVER=native"
# Version 2.60 copies those requests again after each window, which takes long with large pictures.
_OVERHEAD_SECONDS = 60.0
_END_OF_REPORT = "Inferences/Second vs. Client"
_EMPTY_WINDOW = "No valid requests recorded"
_TOO_SHORT = "a window passed with no reply; measure for longer"
_MODEL_STATISTICS = re.compile(
    r"(?:Server:|(?P<model>\S+), version:.*)\s+Inference count: (?P<images>\d+)\s+"
    r"Execution count: (?P<executions>\d+)\s+.*\s+.*queue (?P<queue>\d+) usec(?P<compute>.*)"
)


@dataclass(frozen=True)
class Load:
    """`concurrency` requests of one picture each, kept in flight for about `seconds`."""

    url: str
    model: str
    input_file: Path
    concurrency: int = 1
    seconds: float = 3.0
    # perf_analyzer silently drops a parameter of any floating-point type.
    parameters: Mapping[str, int | str] = field(default_factory=dict)


@dataclass(frozen=True)
class Measurement:
    concurrency: int
    images_per_second: float
    p50_ms: float
    p99_ms: float
    mean_batch: float  # as Triton counts it; for an ensemble, that of its engine step
    # What a request spends, on average, queueing and in each step. A fused model's one step is "compute".
    server_ms: dict[str, float] = field(default_factory=dict)


def write_input(pictures: Iterable[bytes], path: Path) -> Path:
    """Write encoded pictures as a file for `--input-data`. perf_analyzer sends them in turn."""
    tensors = (struct.pack("<I", len(picture)) + picture for picture in pictures)
    steps = [{contract.IMAGE: {"b64": base64.b64encode(tensor).decode()}} for tensor in tensors]
    write_whole(path, json.dumps({"data": steps}).encode())
    return path


def find_perf_analyzer() -> str:
    """Look on PATH, then in this Python's environment, which need not be activated."""
    folders = [*os.get_exec_path(), sysconfig.get_path("scripts")]
    found = shutil.which("perf_analyzer", path=os.pathsep.join(folders))
    if found is None:
        raise BoxwrightError(
            "perf_analyzer is not installed: run `python -m boxwright_tools.measuring.install`, "
            "or `pip install perf-analyzer` where glibc is 2.38 or newer"
        )
    return found


def split_url(url: str) -> tuple[str, str]:
    """perf_analyzer takes the protocol and HOST:PORT apart."""
    url = without_login(url)
    scheme, _, address = url.strip().rpartition("://")
    if scheme not in ("", "grpc", "http"):
        raise BoxwrightError(f"cannot measure {url}: give an address without TLS, as HOST:PORT or http://")
    return scheme or "grpc", address.rstrip("/")


def command_line(load: Load) -> list[str]:
    interval_ms = max(1, round(1000 * load.seconds / _WINDOWS / _WINDOW_STRETCH))
    protocol, address = split_url(load.url)
    words = ["env", _KEEP_FREED_MEMORY, _SYSTEM_RESOLVER, find_perf_analyzer()]
    words += ["-m", load.model, "-i", protocol, "-u", address, "-v"]
    words += ["--input-data", str(load.input_file.resolve()), "--concurrency-range", str(load.concurrency)]
    words += ["-p", str(interval_ms), "-r", str(_WINDOWS), "-s", str(_ANY_SPREAD_PERCENT)]
    if load.concurrency > _MOST_THREADS:
        words += ["--async", "--max-threads", str(_MOST_THREADS)]
    for name, value in load.parameters.items():
        if not isinstance(value, int | str):
            raise BoxwrightError(f"perf_analyzer can send only whole numbers and text, and {name} is {value}")
        words += ["--request-parameter", f"{name}:{value}:{'string' if isinstance(value, str) else 'int'}"]
    return words


def measure(load: Load) -> Measurement:
    """Run perf_analyzer. It now and then hangs, so a run has a time limit and one more try."""
    report = _run(load)
    if complaint := _complaint(report):
        log.print(f"perf_analyzer gave no result ({complaint}); trying once more")
        report = _run(replace(load, seconds=4 * load.seconds) if complaint == _TOO_SHORT else load)
    if complaint := _complaint(report):
        raise BoxwrightError(f"perf_analyzer could not measure {load.model!r}: {complaint}")
    return read_report(report)


def _run(load: Load) -> str:
    """Return what perf_analyzer printed. A hang after the report is complete costs only a moment."""
    lines = []
    with subprocess.Popen(
        command_line(load), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        assert process.stdout is not None
        watchdog = threading.Timer(2 * load.seconds + _OVERHEAD_SECONDS, process.kill)
        watchdog.start()
        try:
            for line in process.stdout:
                lines.append(line)
                if line.startswith(_END_OF_REPORT):
                    break
            # Let its last requests finish, so that they do not load the next run.
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout=load.seconds / 2)
        finally:
            watchdog.cancel()
            process.kill()
        return "".join(lines) + process.stdout.read()


def _complaint(report: str) -> str | None:
    """Why the run gave no result, if it did not. A report that follows a failed request does not count."""
    if error := re.search(r"^(?:Thread \[\d+\] had error|error): (.+)", report, re.MULTILINE):
        return error[1].strip()
    if _END_OF_REPORT in report:
        return None
    if _EMPTY_WINDOW in report:
        return _TOO_SHORT
    last_line = report.strip().rpartition("\n")[2].strip()
    return f"it stopped or ran out of time, after printing {last_line!r:.300}"


def read_report(report: str) -> Measurement:
    """Read the output of `perf_analyzer -v` for one concurrency."""

    def numbers(pattern: str) -> list[float]:
        found = [float(number) for number in re.findall(pattern, report)]
        if not found:
            raise BoxwrightError(f"this perf_analyzer's report has nothing like {pattern!r}")
        return found

    steps = list(_MODEL_STATISTICS.finditer(report))
    steps = steps[1:] or steps  # an ensemble's own totals come before its steps
    return Measurement(
        concurrency=int(numbers(r"Request concurrency: (\d+)")[0]),
        # The first window holds the connecting and the filling of the queue.
        images_per_second=fmean(numbers(r"Pass \[[2-9]\] throughput: (\S+)")),
        p50_ms=numbers(r"p50 latency: (\d+)")[0] / 1000,
        p99_ms=numbers(r"p99 latency: (\d+)")[0] / 1000,
        mean_batch=_mean_batch(steps),
        server_ms=_server_ms(steps),
    )


def _mean_batch(steps: list[re.Match[str]]) -> float:
    if not steps:
        raise BoxwrightError("the server gave perf_analyzer no statistics")
    engine = next((step for step in steps if (step["model"] or "").endswith("engine")), steps[0])
    return int(engine["images"]) / max(1, int(engine["executions"]))


def _server_ms(steps: list[re.Match[str]]) -> dict[str, float]:
    times = {"queue": sum(int(step["queue"]) for step in steps) / 1000}
    for step in steps:
        name = (step["model"] or "compute").rpartition("_")[2]
        times[name] = sum(map(int, re.findall(r"\d+", step["compute"]))) / 1000
    return times
