"""The baseline, client-side processing and the bound.

Every instance count that is tried is a model of its own in one server, because a restart costs more than
a measurement, and an idle instance costs nothing.
"""

import itertools
from functools import partial
from pathlib import Path

import tritonclient.grpc

from boxwright_client import contract
from boxwright_tools.measuring.perf_analyzer import Load, Measurement, measure
from boxwright_tools.repository import open_model
from comparison import rival_configs
from comparison.builds import SIDE
from comparison.client_processes import ClientSide, client_processes
from comparison.study import CORES, SAMPLE, Contender, Setting, Study

# Their instances have no priorities, so the rate limiter could only slow them.
_LOAD_OPTIONS = ("--rate-limit=off", "--disable-auto-complete-config", f"--model-load-thread-count={CORES}")
# Room for every FP32 tensor in flight between the baseline's steps.
_PINNED_POOL = f"--pinned-memory-pool-byte-size={1 << 30}"


def stock_rivals(study: Study, baseline: bool, client_side: bool) -> None:
    """These two share the stock graph's engine, and so a server."""
    repo = study.scratch / "rivals"
    counts = {
        "preprocess": _counts(CORES // 2, 3 * CORES // 4, CORES),
        "engine": [4, 6, 8] if study.on_gpu else [1, 2],
        "postprocess": _counts(CORES // 4, CORES // 2),
    }
    stock = open_model(study.scratch / "stock", "stock")
    for instances in counts["engine"]:
        rival_configs.write_stock_engine(repo, stock, instances)
    if baseline:
        _write_baselines(repo, counts)
    with study.serving(repo, *_LOAD_OPTIONS, _PINNED_POOL) as server:
        if baseline:

            def trial(setting: Setting, seconds: float) -> Measurement:
                return measure(
                    Load(
                        server.grpc_url, _baseline(setting), study.input_file, setting["concurrency"], seconds
                    )
                )

            concurrencies = [2 * CORES, 4 * CORES, 8 * CORES] if study.on_gpu else [CORES, 2 * CORES]
            best = study.contest("baseline", {**counts, "concurrency": concurrencies}, trial)
            study.record("baseline", detections=study.count_detections(server, _baseline(best)))
        if client_side:
            _client_side(study, server.grpc_url, counts["engine"])


def bound(study: Study, *others: Contender) -> None:
    """`others` are being served meanwhile, and take turns with it."""
    repo = study.scratch / "bound"
    fused = open_model(study.scratch / "fused", "fused")
    ours = fused.manifest.serving.instances.get("fused", 1)
    counts = _counts(ours - 2, ours, ours + 2) if study.on_gpu else [1, 2]
    for instances in {1, *counts}:
        rival_configs.write_bound(repo, fused, instances)
    batch = fused.manifest.serving.max_batch if study.on_gpu else 1

    with study.serving(repo, *_LOAD_OPTIONS) as server:

        def trial(setting: Setting, seconds: float) -> Measurement:
            model = rival_configs.bound_name(setting["instances"])
            concurrency = setting["instances"] * setting["requests_an_instance"]
            return measure(Load(server.grpc_url, model, study.input_file, concurrency, seconds))

        axes = {"instances": counts, "requests_an_instance": [batch, 2 * batch, 3 * batch]}
        at_full_load = partial(trial, study.search("bound", axes, trial), study.seconds)
        # One client is served best by one instance, whose caches stay warm.
        with_one_client = study.one_client(server, rival_configs.bound_name(1))
        study.compare(*others, Contender("bound", at_full_load, with_one_client))


def _counts(*values: int) -> list[int]:
    return sorted({max(1, value) for value in values})


def _write_baselines(repo: Path, counts: dict[str, list[int]]) -> None:
    for step in ("preprocess", "postprocess"):
        for instances in counts[step]:
            rival_configs.write_python_step(repo, step, instances)
    for combination in itertools.product(*counts.values()):
        rival_configs.write_baseline(repo, *combination)


def _baseline(setting: Setting) -> str:
    return rival_configs.baseline_name(setting["preprocess"], setting["engine"], setting["postprocess"])


def _client_side(study: Study, url: str, engine_counts: list[int]) -> None:
    def job(setting: Setting) -> ClientSide:
        return ClientSide(url, rival_configs.step_name("engine", setting["engine"]), SIDE)

    processes = [CORES, 2 * CORES, 3 * CORES]
    with client_processes(study.pictures, max(processes)) as run:
        best = study.contest(
            "client_side",
            {"engine": engine_counts, "processes": processes},
            lambda setting, seconds: run(job(setting), setting["processes"], seconds),
        )
    with tritonclient.grpc.InferenceServerClient(url) as client:
        found = [job(best).detect(client, picture) for picture in study.pictures[:SAMPLE]]
    study.record("client_side", detections=sum(outputs[contract.NUM_DETS].item() for outputs in found))
