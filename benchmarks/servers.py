"""The `boxwright` command as users run it, from this checkout or another, and a server's memory."""

import os
import subprocess
import sys
import sysconfig
import time
import venv
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event, Thread

import psutil

from boxwright_client.errors import BoxwrightError
from boxwright_tools.measuring.server_metrics import gpu_memory_mib_of
from boxwright_tools.server.supervisor import free_ports

CHECKOUT = Path(__file__).resolve().parents[1]
_GIB = 1 << 30
_LOG_LINES = 40  # shown when a server does not start
_SHARED_MEMORY = ("/dev/", "/memfd:")


@dataclass(frozen=True)
class Launch:
    repo: Path
    model: str
    python: Path = Path(sys.executable)
    environment: Mapping[str, str] = field(default_factory=dict)
    triton_args: Sequence[str] = ()
    cores: Sequence[int] = ()  # to hold it to; none means all

    def command(self, *words: str) -> list[str]:
        held = ["taskset", "--cpu-list", ",".join(map(str, self.cores))] if self.cores else []
        return [*held, str(self.python), "-m", "boxwright_tools", *words, f"--repo={self.repo}"]


def run_boxwright(launch: Launch, *words: str) -> None:
    ended = subprocess.run(launch.command(*words), capture_output=True, text=True, check=False)
    if ended.returncode:
        raise BoxwrightError(f"`{words[0]}` failed for {launch.model}: {ended.stderr.strip()}")


class Served:
    def __init__(self, launch: Launch, ports: Sequence[int]) -> None:
        self.model = launch.model
        self.grpc_url = f"127.0.0.1:{ports[1]}"
        self.log: list[str] = []
        self.is_ready, self.started_at = False, time.monotonic()
        flags = [
            f"--{kind}-port={port}" for kind, port in zip(("http", "grpc", "metrics"), ports, strict=True)
        ]
        command = launch.command("serve", *flags, "--drain-timeout=0")
        command += [f"--triton-arg={word}" for word in launch.triton_args]
        self.process = subprocess.Popen(
            command, env=os.environ | dict(launch.environment), stderr=subprocess.PIPE, text=True
        )
        self._settled = Event()
        Thread(target=self._read_log, daemon=True).start()

    def wait_until_ready(self) -> None:
        self._settled.wait()
        if not self.is_ready:
            raise BoxwrightError(f"{self.model} did not start:\n{''.join(self.log[-_LOG_LINES:])}")

    def family(self) -> list[psutil.Process]:
        serve = psutil.Process(self.process.pid)
        return [serve, *serve.children(recursive=True)]

    def memory(self) -> dict[str, float]:
        """In GiB. "own" leaves out `tritonserver` itself."""
        family = self.family()
        own = [process for process in family if process.name() != "tritonserver"]
        gpu_gib = round(gpu_memory_mib_of({process.pid for process in family}) / 1024, 2)
        return {"gpu_gib": gpu_gib, "host_gib": pss_gib(family), "own_host_gib": pss_gib(own)}

    def _read_log(self) -> None:
        for line in self.process.stderr or ():
            self.log.append(line)
            if line.startswith("ready: "):
                self.is_ready = True
                self._settled.set()
        self._settled.set()


def start(launches: Mapping[str, Launch]) -> dict[str, Served]:
    ports = iter(free_ports(3 * len(launches)))
    return {name: Served(launch, [next(ports) for _ in range(3)]) for name, launch in launches.items()}


def stop(servers: Collection[Served]) -> None:
    for server in servers:
        server.process.terminate()
    for server in servers:
        server.process.wait()


@contextmanager
def serving(launch: Launch) -> Iterator[Served]:
    """A server that no other part has used."""
    server = Served(launch, free_ports(3))
    try:
        server.wait_until_ready()
        yield server
    finally:
        stop([server])


def python_for(checkout: Path, folder: Path) -> Path:
    """A Python with this one's packages and another checkout's Boxwright. Triton ignores PYTHONPATH."""
    if not (checkout / "backends" / "boxwright").is_dir():
        raise BoxwrightError(f"{checkout} is not a checkout of Boxwright")
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    own = [str(checkout.resolve() / part) for part in ("backends", "clients", "tools")]
    (packages / "checkout.pth").write_text(
        "\n".join([*own, *(path for path in sys.path if "-packages" in path)])
    )
    return folder / "bin" / "python"


def pss_gib(processes: Iterable[psutil.Process]) -> float:
    """Their PSS as if nothing else ran: Linux would share a library's pages out among all of the servers."""
    total, libraries = 0, defaultdict[str, int](int)
    for process in processes:
        for region in process.memory_maps():
            if region.path.startswith("/") and not region.path.startswith(_SHARED_MEMORY):
                total += region.anonymous
                libraries[region.path] = max(libraries[region.path], region.rss - region.anonymous)
            else:
                total += region.pss
    return round((total + sum(libraries.values())) / _GIB, 2)
