"""The ensembles that people write without Boxwright, a model that does nothing, and client-side processing.

To find an ensemble's best instance counts, each count is a model of its own in one server: a restart costs
more than a measurement. The winner then gets a server to itself, so that its memory is its own.
"""

from collections.abc import Collection, Mapping
from functools import partial
from itertools import product
from pathlib import Path

import tritonclient.grpc

from boxwright_client import contract
from boxwright_tools.measuring.perf_analyzer import Load, Measurement, measure
from boxwright_tools.repository import open_model
from comparison import rival_configs
from comparison.builds import SIDE, folder_of
from comparison.client_processes import ClientSide, client_processes
from comparison.servers import Launch, Served, serving
from comparison.study import CORES, SAMPLE, Setting, Study

NAMES = ("tuned", "usual", "nothing")
_TRITON_ARGS = (
    # Their instances have no priorities, so the rate limiter could only slow them.
    "--rate-limit=off",
    "--disable-auto-complete-config",
    f"--model-load-thread-count={CORES}",
)
# Room for every tensor in flight between the steps.
_PINNED_POOL_BYTES = {"tuned": 3 << 28, "usual": 1 << 30, "nothing": 1 << 28}
_SEARCH_IN_FLIGHT = 32
_NOTHING_INSTANCES = 8

Counts = Mapping[str, list[int]]  # to try, by step


def best_launches(study: Study, names: Collection[str]) -> dict[str, Launch]:
    """An ensemble whose best counts are in the results already is not searched again."""
    to_search = [name for name in names if name != "nothing" and "setting" not in study.results.get(name, {})]
    searched = {name: _write(study, name, _counts(study, name), "search") for name in to_search}
    with serving(searched) as servers:
        for name, server in servers.items():
            in_flight = _SEARCH_IN_FLIGHT if study.on_gpu else CORES
            study.search(
                name, {**_counts(study, name), "in flight": [in_flight]}, partial(_trial, study, server)
            )
    launches = {}
    for name in names:
        if name == "nothing":
            rival_configs.write_nothing(study.scratch / name, _NOTHING_INSTANCES)
            launches[name] = _launch(name, study.scratch / name, name)
        else:
            best = study.results[name]["setting"]
            launches[name] = _write(study, name, {step: [best[step]] for step in rival_configs.STEPS}, "best")
    return launches


def client_side(study: Study) -> None:
    """The stock graph's engine alone, with letterbox and NMS in client processes."""
    repo, counts = study.scratch / "client-side", _counts(study, "usual")["engine"]
    for instances in counts:
        rival_configs.write_stock_engine(repo, open_model(study.scratch / "stock", "stock"), instances)
    with serving({"engines": _launch("usual", repo, "")}) as servers:
        url = servers["engines"].grpc_url

        def job(setting: Setting) -> ClientSide:
            return ClientSide(url, rival_configs.step_name("engine", setting["engine"]), SIDE)

        processes = [CORES, 2 * CORES, 3 * CORES]
        with client_processes(study.pictures, max(processes)) as run:
            best = study.contest(
                "client-side",
                {"engine": counts, "processes": processes},
                lambda setting, seconds: run(job(setting), setting["processes"], seconds),
            )
        with tritonclient.grpc.InferenceServerClient(url) as client:
            found = [job(best).detect(client, picture) for picture in study.pictures[:SAMPLE]]
    study.record("client-side", detections=sum(outputs[contract.NUM_DETS].item() for outputs in found))


def _counts(study: Study, name: str) -> Counts:
    counts = {
        "usual": ([CORES // 2, 3 * CORES // 4, CORES], [4, 6, 8], [CORES // 4, CORES // 2]),
        "tuned": (
            [5 * CORES // 8, 7 * CORES // 8, CORES],
            [2, 4, 6],
            [CORES // 8, 3 * CORES // 16, CORES // 4],
        ),
    }[name]
    preprocess, engine, postprocess = (sorted({max(1, count) for count in step}) for step in counts)
    return {
        "preprocess": preprocess,
        "engine": engine if study.on_gpu else [1, 2],
        "postprocess": postprocess,
    }


def _write(study: Study, name: str, counts: Counts, purpose: str) -> Launch:
    """The launch names the last ensemble written."""
    repo = study.scratch / f"{name}-{purpose}"
    for step in ("preprocess", "postprocess"):
        for instances in counts[step]:
            rival_configs.write_python_step(repo, name, step, instances)
    for instances in counts["engine"]:
        if name == "usual":
            rival_configs.write_stock_engine(repo, open_model(study.scratch / "stock", "stock"), instances)
        else:
            rival_configs.write_tuned_engine(repo, folder_of(study, "batch-32"), instances)
    models = [rival_configs.write_ensemble(repo, name, each) for each in product(*counts.values())]
    return _launch(name, repo, models[-1])


def _launch(name: str, repo: Path, model: str) -> Launch:
    pool = f"--pinned-memory-pool-byte-size={_PINNED_POOL_BYTES[name]}"
    return Launch(repo, model, triton_args=(*_TRITON_ARGS, pool))


def _trial(study: Study, server: Served, setting: Setting, seconds: float) -> Measurement:
    model = rival_configs.ensemble_name([setting[step] for step in rival_configs.STEPS])
    return measure(Load(server.grpc_url, model, study.input_file, setting["in flight"], seconds))
