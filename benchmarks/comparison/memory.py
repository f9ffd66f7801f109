"""Memory beyond the plain case: after large pictures, with three models, and for a Jetson."""

import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice

from boxwright_client import Client
from boxwright_tools.measuring.perf_analyzer import Load, Measurement, measure
from boxwright_tools.repository import open_model, publish
from comparison.servers import Launch, Served, serving
from comparison.study import Study, enlarged

_LARGE_PICTURES = 500
_LARGE_IN_FLIGHT = 32
_TWELVE_MEGAPIXELS = (4000, 3000)
_REST_S = 60
_THREE = ("a", "b", "c")


class LargePictures:
    """`send`, then anything that leaves these servers alone, then `measure`."""

    def __init__(self, study: Study, servers: Mapping[str, Served]) -> None:
        self._study = study
        self._servers = {name: server for name, server in servers.items() if name in ("ensemble", "fused")}
        self._rested_at = 0.0

    def send(self) -> None:
        photos = [enlarged(picture, _TWELVE_MEGAPIXELS) for picture in self._study.pictures[:8]]
        for name, server in self._servers.items():
            before = server.memory()
            with Client(server.grpc_url) as client, ThreadPoolExecutor(_LARGE_IN_FLIGHT) as pool:
                list(pool.map(partial(client.detect, name), islice(cycle(photos), _LARGE_PICTURES)))
            self._study.record(f"{name}-large", before=before, peak=server.memory())
            self._rested_at = self._rested_at or time.monotonic() + _REST_S

    def measure(self) -> None:
        time.sleep(max(0.0, self._rested_at - time.monotonic()))
        for name, server in self._servers.items():
            self._study.record(f"{name}-large", after=server.memory())


def three_models(study: Study) -> None:
    """Three copies in the default layout, against one of them alone with as many requests in flight."""
    repo = study.scratch / "three"
    for name in _THREE:
        publish(repo, name, open_model(study.scratch / "ensemble", "ensemble"))
    with serving({"three": Launch(repo, _THREE[0])}) as servers, ThreadPoolExecutor(len(_THREE)) as pool:

        def run(models: tuple[str, ...], in_flight: int) -> Measurement:
            url, each = servers["three"].grpc_url, max(1, in_flight // len(models))
            runs = list(
                pool.map(
                    measure, [Load(url, name, study.input_file, each, 2 * study.seconds) for name in models]
                )
            )
            slowest = max(runs, key=lambda run: run.p99_ms)
            rate = sum(run.images_per_second for run in runs)
            return Measurement(in_flight, rate, slowest.p50_ms, slowest.p99_ms, slowest.mean_batch)

        in_flight = study.loads[-1]
        study.in_turns(
            {
                "three-models": partial(run, _THREE, in_flight),
                "one-of-three": partial(run, _THREE[:1], in_flight),
            }
        )
        study.record("three-models", **servers["three"].memory())


def jetson(study: Study) -> None:
    """A repository for a Jetson, served on this machine."""
    names = ["jetson", *(["other-jetson"] if study.other_python else [])]
    with serving({name: study.launch(name) for name in names}) as servers:
        for name, server in servers.items():
            measure(Load(server.grpc_url, name, study.input_file, 8, study.seconds))
            study.record(name, **server.memory())
