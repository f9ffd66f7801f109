"""Starts Triton, supervises each model, starts Triton again after a fault, and stops it cleanly.

Triton never replaces a dead worker, and goes on calling its model ready. Reloading that model alone is not
enough: the worker may have died holding locks that it shares with Triton, and the unload then never ends.
"""

import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from boxwright_client.errors import BoxwrightError
from boxwright_tools.repository.claims import Claim
from boxwright_tools.repository.contents import (
    is_native,
    list_servable,
    list_strays,
    list_versions,
    readable_manifests,
)
from boxwright_tools.server.arguments import usable_gpus
from boxwright_tools.server.installation import assemble_backends, find_triton
from boxwright_tools.server.memory_needs import max_http_bytes
from boxwright_tools.server.model_supervisor import CHECK_INTERVAL_S, ModelSupervisor, Stamp, config_stamp
from boxwright_tools.server.process_health import HangWatch
from boxwright_tools.server.proxy.process import Proxy
from boxwright_tools.server.run_folder import run_folder
from boxwright_tools.server.settings import (
    ANY_PORTS,
    LOOPBACK,
    ServerPorts,
    ServerSettings,
    ServerTls,
    check_ports,
)
from boxwright_tools.server.triton_process import TritonProcess

# How long requests under way may hold up the restart after a fault.
_FAULT_DRAIN_S = 2


class _StartError(BoxwrightError):
    """Triton ended or hung before it opened its ports."""


class Server:
    """`run` serves until `stop` is called, which a signal handler or another thread may do."""

    def __init__(self, settings: ServerSettings, say: Callable[[str], None] = lambda line: None) -> None:
        self.grpc_url = settings.url("grpc")
        self.http_url = settings.url("http")
        self.metrics_url = settings.url("metrics")
        self.pid = 0  # tritonserver's
        self.ready = threading.Event()
        self._settings = settings
        self._log = say
        self._has_served = self._hung_last_time = False
        self._failed: set[str] = set()  # the models whose current version did not load
        self._strays: set[str] = set()
        self._drains = True
        self._stopping = False  # not an Event, whose lock a signal handler must not take

    def stop(self, *, drain: bool = True) -> None:
        """Asks `run` to end. Without `drain`, Triton is killed, unless it is already draining."""
        if not self._stopping:
            self._drains, self._stopping = drain, True

    def stop_on_signals(self) -> None:
        """Only the main thread may call this."""
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda *_: self.stop())

    def run(self) -> None:
        found = find_triton()
        if not self._settings.is_private:
            check_ports(self._settings)
        manifests = readable_manifests(self._settings.repo).values()
        limit = self._settings.max_http_bytes or max_http_bytes(manifests)
        settings = replace(self._settings, max_http_bytes=limit)
        claim = Claim(settings.repo)
        with closing(claim), run_folder() as folder, Proxy(settings, folder, limit, self._say) as proxy:
            if settings.is_private:
                self.grpc_url = folder.grpc_url
            assemble_backends(found, folder.backends, cache_guard=settings.is_private)
            load_later = False
            while not self._stopping:
                models = self._loadable_models(folder.backends)
                if not models and not self._has_served:
                    raise BoxwrightError(
                        f"{settings.repo} has no model to serve: run `boxwright build`, or give --repo"
                    )
                if self._has_served:
                    settings = replace(settings, must_load_all=False)
                # Doubtful models are loaded one by one once Triton is up, so that they hold up no other.
                doubtful = models if load_later else self._doubtful_models(settings)
                at_start = {name: stamp for name, stamp in models.items() if name not in doubtful}
                triton = TritonProcess(found, folder, settings, at_start, self._say)
                self.pid = triton.pid
                try:
                    if self._wait_until_up(triton, list(models)):
                        load_later = False
                        self._supervise(triton, proxy, dict.fromkeys(models) | at_start)
                except _StartError as error:
                    no_model_can_load = triton.lacks_a_library() and not self._has_served
                    if load_later or settings.must_load_all or no_model_can_load:
                        raise
                    self._say(f"{error}; starting it again, to load each model by itself")
                    load_later = True
                finally:
                    gently = self._stopping and self._drains and self.ready.is_set()
                    if gently:
                        proxy.stop()  # its idle connections would hold up Triton's exit
                    triton.stop(gently=gently)
                    self.ready.clear()

    def _say(self, line: str) -> None:
        with suppress(OSError):  # a full disk is no reason to stop serving
            self._log(line)

    def _doubtful_models(self, settings: ServerSettings) -> set[str]:
        doubtful = set(self._failed)
        for name, manifest in readable_manifests(settings.repo).items():
            try:
                usable_gpus([manifest])
            except BoxwrightError:
                if settings.must_load_all:
                    raise
                doubtful.add(name)
        return doubtful

    def _loadable_models(self, backends: Path) -> dict[str, Stamp]:
        repo = self._settings.repo
        self._warn_of_strays()
        models = {}
        for name in list_servable(repo):
            stamp = config_stamp(repo, name)
            if is_native(repo / name) and not (backends / "tensorrt").exists():
                self._say(
                    f"{name}: left out, since this Triton has no TensorRT backend; NVIDIA's container has"
                )
            else:
                models[name] = stamp
        return models

    def _warn_of_strays(self) -> None:
        with suppress(BoxwrightError, OSError):
            strays = list_strays(self._settings.repo)
            for name in sorted(strays.keys() - self._strays):
                self._say(f"warning: {name} is left out, since {strays[name]}")
            self._strays = set(strays)

    def _wait_until_up(self, triton: TritonProcess, models: list[str]) -> bool:
        """Triton opens its ports once every model has loaded or failed. False if this run is given up."""
        self._say(f"loading {', '.join(models)}")
        watch = HangWatch(self._settings.hang_timeout_s)
        while not self._stopping:
            with suppress(BoxwrightError):
                triton.control.resident()
                self._hung_last_time = False
                return True
            if not triton.running:
                triton.stop(gently=False)
                raise _StartError(f"Triton did not start: {triton.complaint() or f'it {triton.ending}'}")
            if triton.stopped.is_overdue():
                self._say("Triton has been stopped; starting it again")
                return False
            if triton.lacks_a_library() or watch.has_hung(triton.family()):
                reason = triton.complaint() or watch.verdict
                if self._hung_last_time:
                    self._hung_last_time = False
                    raise _StartError(f"Triton did not start: {reason}")
                # Triton can hang on a repository that it loads at the next try.
                self._say(f"{reason}; trying once more")
                self._hung_last_time = True
                return False
            time.sleep(CHECK_INTERVAL_S / 2)
        return False

    def _supervise(self, triton: TritonProcess, proxy: Proxy, loaded: dict[str, Stamp]) -> None:
        """Returns when we are told to stop, or when Triton needs starting again."""
        leave = threading.Event()
        supervisors: dict[str, ModelSupervisor] = {}
        left_out = {
            name for name in loaded.keys() ^ self._listed() if not list_versions(self._settings.repo, name)
        }

        def supervise_new_models() -> None:
            for name in (loaded.keys() | self._listed()) - left_out - supervisors.keys():
                supervisors[name] = ModelSupervisor(
                    triton, self._settings, name, loaded.get(name), leave, self._say
                )
                supervisors[name].start()

        supervise_new_models()
        first = dict(supervisors)
        try:
            while not self._stopping and triton.running:
                if triton.stopped.is_overdue():
                    self._say("Triton has been stopped; starting it again")
                    leave.set()
                    return
                self._warn_of_strays()
                supervise_new_models()
                has_tried = all(each.has_tried for each in first.values())
                self._has_served |= any(each.is_serving for each in supervisors.values())
                # A new model counts only once it has been tried, so that adding one does not upset a load
                # balancer.
                is_down = any(each.failure and not each.is_serving for each in supervisors.values())
                triton.folder.show_readiness(has_tried and not is_down)
                if self._has_served:
                    proxy.keep_open()
                if has_tried and not self.ready.is_set():
                    self._announce(first)
                if leave.wait(CHECK_INTERVAL_S if self.ready.is_set() else CHECK_INTERVAL_S / 8):
                    break
            if not (self._has_served or self._stopping):
                raise BoxwrightError(f"Triton did not start: {triton.complaint() or 'it failed in a load'}")
        except BaseException:
            leave.set()
            raise
        finally:
            triton.folder.show_readiness(False)
            self._failed = {name for name, each in supervisors.items() if each.failure}
        self._drain(triton, supervisors, leave)

    def _announce(self, supervisors: dict[str, ModelSupervisor]) -> None:
        """Says that the server is ready, once every model has been tried. Raises if none has loaded."""
        if not self._has_served:
            failures = (f"{name}: {each.failure}" for name, each in supervisors.items() if each.failure)
            raise BoxwrightError(f"Triton did not start any model. {'; '.join(failures)}")
        self._say(f"ready: gRPC on {self.grpc_url}, HTTP on {self.http_url}, metrics on {self.metrics_url}")
        self.ready.set()

    def _drain(
        self, triton: TritonProcess, supervisors: dict[str, ModelSupervisor], leave: threading.Event
    ) -> None:
        stopping = self._stopping
        if not self._drains:
            leave.set()
            return
        self._say("finishing the requests under way" if stopping else "starting Triton again")
        triton.stopped.resume()
        leave.set()
        deadline = time.monotonic() + (self._settings.drain_timeout_s if stopping else _FAULT_DRAIN_S)
        for name, supervisor in supervisors.items():
            supervisor.join(max(0.0, deadline - time.monotonic()))
            if stopping and not supervisor.drained:
                self._say(f"{name}: still busy at the end of --drain-timeout, so some requests may fail")
        # Asked last, because a Triton that crashes closes its ports before it has ended.
        if not triton.running:
            self._say(f"Triton {triton.ending}")

    def _listed(self) -> set[str]:
        """The repository's models, or none while it is out of reach, which is no reason to stop serving."""
        with suppress(BoxwrightError, OSError):
            return set(list_servable(self._settings.repo))
        return set()


@contextmanager
def running_server(
    repo: Path,
    *,
    tls: ServerTls | None = None,
    allow_shared_memory: bool = False,
    triton_args: Sequence[str] = (),
    drain: bool = True,
    ports: ServerPorts = ANY_PORTS,
    say: Callable[[str], None] = lambda line: None,
) -> Iterator[Server]:
    """What `boxwright serve` runs, on loopback, for as long as the block lasts.

    `say` gets every line of the log, from other threads. Without `drain`, requests under way at the end may
    fail; that saves the two seconds that Triton takes to dismiss its workers.
    """
    spare = (port for port in free_ports(2 * len(ports)) if port not in ports)
    http, grpc, metrics = (port or next(spare) for port in ports)
    settings = ServerSettings(
        repo, LOOPBACK, http, grpc, metrics, tls, allow_shared_memory, triton_args=tuple(triton_args)
    )
    with running_in_thread(Server(settings, say), drain) as server:
        yield server


@contextmanager
def running_in_thread(server: Server, drain: bool) -> Iterator[Server]:
    """Enters the block once the server is ready."""
    running: Future[None] = Future()

    def run() -> None:
        try:
            server.run()
        except BaseException as error:
            running.set_exception(error)
        else:
            running.set_result(None)

    # Python would wait for any other kind of thread before it runs the exit handler that stops this one.
    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        while not server.ready.wait(CHECK_INTERVAL_S / 4):
            if running.done():
                running.result()
        yield server
    finally:
        server.stop(drain=drain)
        thread.join()
    if running.done():  # in a fork of this process, it never is
        running.result()


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)
        ]
