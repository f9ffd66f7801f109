"""The ensemble that an expert would write without Boxwright, and a model that does nothing.

To find the ensemble's best instance counts, each count is a model of its own in one server: a restart costs
more than a measurement. The winner then gets a server to itself, so that its memory is its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from tritonclient.grpc import model_config_pb2 as schema

from benchmarks.rival_steps import NETWORK_PARAMETER, SIDE_PARAMETER, SOURCE_SIZE
from benchmarks.servers import CHECKOUT, Launch, serving
from benchmarks.study import CORES, SIDE, Setting, Study
from boxwright.manifest import CANDIDATES, PIXELS, read_manifest
from boxwright_client import contract
from boxwright_tools.measuring.perf_analyzer import Measurement, measure
from boxwright_tools.repository.configs import render

_PORTS = {
    contract.IMAGE: ("TYPE_STRING", [1]),
    PIXELS: ("TYPE_UINT8", [SIDE, SIDE, 3]),
    CANDIDATES: ("TYPE_FP32", [-1, 6]),
    SOURCE_SIZE: ("TYPE_INT32", [2]),
    contract.NUM_DETS: ("TYPE_INT32", [1]),
    contract.DET_BOXES: ("TYPE_FP32", [-1, 4]),
    contract.DET_SCORES: ("TYPE_FP32", [-1]),
    contract.DET_CLASSES: ("TYPE_INT32", [-1]),
    contract.IMAGE_SIZE: ("TYPE_INT32", [2]),
}
Ports = tuple[tuple[str, ...], tuple[str, ...]]  # the names of the inputs, and of the outputs
_WHOLE: Ports = (contract.IMAGE,), contract.BOX_OUTPUTS
_STEPS: dict[str, Ports] = {
    "preprocess": ((contract.IMAGE,), (PIXELS, SOURCE_SIZE)),
    "engine": ((PIXELS,), (CANDIDATES,)),
    "postprocess": ((CANDIDATES, SOURCE_SIZE), contract.BOX_OUTPUTS),
}
_TRITON_ARGS = (
    # Their instances have no priorities, so the rate limiter could only slow them.
    "--rate-limit=off",
    "--disable-auto-complete-config",
    f"--model-load-thread-count={CORES}",
)
# Room for every tensor in flight between the steps.
_TUNED_PINNED_BYTES, _NOTHING_PINNED_BYTES = 3 << 28, 1 << 28
_SEARCH_IN_FLIGHT = 32
_NOTHING_INSTANCES, _NOTHING_BATCH = 8, 64


def tuned(study: Study) -> Launch:
    """If the results have its best counts already, they are not searched for again."""
    if "setting" not in study.results.get("tuned", {}):
        _search(study)
    best = study.results["tuned"]["setting"]
    return _write_tuned(study, study.scratch / "tuned", {step: [best[step]] for step in _STEPS})


def nothing(study: Study) -> Launch:
    config = _config("nothing", _WHOLE, backend="python", max_batch_size=_NOTHING_BATCH)
    config.instance_group.add(kind="KIND_CPU", count=_NOTHING_INSTANCES)
    config.dynamic_batching.SetInParent()
    _write(study.scratch / "nothing", config, "Nothing")
    return _launch(study.scratch / "nothing", "nothing", _NOTHING_PINNED_BYTES)


def _search(study: Study) -> None:
    wanted = {
        "preprocess": [5 * CORES // 8, 7 * CORES // 8, CORES],
        "engine": [2, 4, 6] if study.on_gpu else [1, 2],
        "postprocess": [CORES // 8, 3 * CORES // 16, CORES // 4],
    }
    counts = {step: sorted({max(1, count) for count in each}) for step, each in wanted.items()}
    with serving(_write_tuned(study, study.scratch / "tuned-search", counts)) as server:

        def trial(setting: Setting, seconds: float) -> Measurement:
            model = _ensemble_name([setting[step] for step in _STEPS])
            return measure(replace(study.load(server, setting["in flight"], seconds), model=model))

        study.search("tuned", {**counts, "in flight": [_SEARCH_IN_FLIGHT if study.on_gpu else CORES]}, trial)


def _write_tuned(study: Study, repo: Path, counts: Mapping[str, list[int]]) -> Launch:
    """An ensemble for each mix of the steps' instance counts. The launch names the last."""
    for step, choices in counts.items():
        for instances in choices:
            _write_step(repo, step, instances, study.folder_of("batch-32"))
    for mix in product(*counts.values()):
        config = _config(_ensemble_name(mix), _WHOLE, platform="ensemble", max_batch_size=1)
        for (step, (inputs, outputs)), instances in zip(_STEPS.items(), mix, strict=True):
            config.ensemble_scheduling.step.add(
                model_name=_step_name(step, instances),
                model_version=1,
                input_map={name: name for name in inputs},
                output_map={name: name for name in outputs},
            )
        _write(repo, config)
    return _launch(repo, config.name, _TUNED_PINNED_BYTES)


def _write_step(repo: Path, step: str, instances: int, network: Path) -> None:
    # Only the engine batches. The others work picture by picture, and a batch would leave instances idle.
    config = _config(_step_name(step, instances), _STEPS[step], backend="python", max_batch_size=1)
    if step == "engine":
        settings = read_manifest(network).serving
        config.max_batch_size = settings.max_batch
        config.instance_group.add(kind=f"KIND_{settings.device.upper()}", count=instances)
        config.dynamic_batching.SetInParent()
        config.parameters[NETWORK_PARAMETER].string_value = str(network)
    else:
        config.instance_group.add(kind="KIND_CPU", count=instances)
        config.parameters[SIDE_PARAMETER].string_value = str(SIDE)
    _write(repo, config, f"Tuned{step.capitalize()}")


def _step_name(step: str, instances: int) -> str:
    return f"x{instances}_{step}"


def _ensemble_name(counts: Sequence[int]) -> str:
    return "_".join(["rival", *map(str, counts)])


def _launch(repo: Path, model: str, pinned_bytes: int) -> Launch:
    return Launch(repo, model, triton_args=(*_TRITON_ARGS, f"--pinned-memory-pool-byte-size={pinned_bytes}"))


def _config(name: str, ports: Ports, **fields: object) -> Any:
    inputs, outputs = (
        [{"name": port, "data_type": _PORTS[port][0], "dims": _PORTS[port][1]} for port in side]
        for side in ports
    )
    return schema.ModelConfig(name=name, input=inputs, output=outputs, **fields)


def _write(repo: Path, config: Any, python_class: str | None = None) -> None:
    folder: Path = repo / config.name / "1"
    folder.mkdir(parents=True, exist_ok=True)
    (folder.parent / "config.pbtxt").write_bytes(render(config))
    if python_class:
        (folder / "model.py").write_text(
            f"import sys\n\nsys.path.insert(0, {str(CHECKOUT)!a})\n"
            f"from benchmarks.rival_models import {python_class} as TritonPythonModel\n"
        )
