"""Every contender at every load. All are served at once and take turns, since a host's speed drifts."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from boxwright.cuda.decoding import SWITCH_VARIABLE
from boxwright_tools.measuring.perf_analyzer import Load, measure
from comparison import rivals
from comparison.servers import Launch, Served, serving
from comparison.study import LOADS, Study, at_load

# Each contender, and the models that it needs built.
CONTENDERS = {
    "ensemble": ["ensemble"],
    "fused": ["fused"],
    "no-jpeg-engines": ["ensemble"],
    "other-ensemble": ["other-ensemble"],
    "other-fused": ["other-fused"],
    "tuned": ["batch-32"],
    "usual": ["stock"],
    "nothing": [],
}


@contextmanager
def served(study: Study, names: Collection[str]) -> Iterator[dict[str, Served]]:
    launches = rivals.best_launches(study, [name for name in names if name in rivals.NAMES])
    launches |= {name: _launch(study, name) for name in names if name not in launches}
    with serving({name: launches[name] for name in names}) as servers:
        study.say(f"serving {', '.join(servers)}")
        yield servers


def race(study: Study, servers: Mapping[str, Served]) -> None:
    def load(server: Served, in_flight: int, seconds: float) -> Load:
        return Load(server.grpc_url, server.model, study.input_file, in_flight, seconds)

    for name, server in servers.items():
        if name != "nothing":
            study.record(name, detections=study.count_detections(server))
        # Enough in flight to reach every instance.
        measure(load(server, LOADS[-2] if study.on_gpu else 2, study.seconds))
    for in_flight in study.loads:
        study.in_turns(
            {
                at_load(name, in_flight): partial(measure, load(server, in_flight, study.seconds))
                for name, server in servers.items()
            }
        )
    for name, server in servers.items():
        study.record(name, **server.memory())


def _launch(study: Study, name: str) -> Launch:
    if name == "no-jpeg-engines":
        return Launch(study.scratch / "ensemble", "ensemble", environment={SWITCH_VARIABLE: "off"})
    return study.launch(name)
