"""Writes the rivals into a model repository."""

import dataclasses
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from tritonclient.grpc import model_config_pb2 as schema

from boxwright.manifest import Serving
from boxwright_client import contract
from boxwright_tools.prepared import Prepared
from boxwright_tools.repository import publish
from boxwright_tools.repository.configs import render
from comparison.builds import SIDE
from comparison.names import NETWORK_FOLDER, SIDE_PARAMETER, SOURCE_SIZE, STOCK_INPUT, STOCK_OUTPUT

_PORTS = {
    contract.IMAGE: ("TYPE_STRING", [1]),
    STOCK_INPUT: ("TYPE_FP32", [3, SIDE, SIDE]),
    STOCK_OUTPUT: ("TYPE_FP32", [-1, -1]),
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
    "preprocess": ((contract.IMAGE,), (STOCK_INPUT, SOURCE_SIZE)),
    "engine": ((STOCK_INPUT,), (STOCK_OUTPUT,)),
    "postprocess": ((STOCK_OUTPUT, SOURCE_SIZE), contract.BOX_OUTPUTS),
}


def step_name(step: str, instances: int) -> str:
    return f"x{instances}_{step}"


def baseline_name(preprocess: int, engine: int, postprocess: int) -> str:
    return f"baseline_{preprocess}_{engine}_{postprocess}"


def bound_name(instances: int) -> str:
    return f"x{instances}_bound"


def write_stock_engine(repo: Path, stock: Prepared, instances: int) -> None:
    serving = replace(stock.manifest.serving, instances={"tensors": instances})
    manifest = replace(stock.manifest, serving=serving)
    publish(repo, step_name("engine", instances), dataclasses.replace(stock, manifest=manifest))


def write_python_step(repo: Path, step: str, instances: int) -> None:
    """No dynamic batching: these steps work picture by picture, and a batch would leave instances idle."""
    config = _config(step_name(step, instances), _STEPS[step], backend="python", max_batch_size=1)
    config.instance_group.add(kind="KIND_CPU", count=instances)
    config.parameters[SIDE_PARAMETER].string_value = str(SIDE)
    _write(repo, config, step.capitalize())


def write_baseline(repo: Path, preprocess: int, engine: int, postprocess: int) -> None:
    config = _config(
        baseline_name(preprocess, engine, postprocess), _WHOLE, platform="ensemble", max_batch_size=1
    )
    for (step, (inputs, outputs)), instances in zip(
        _STEPS.items(), (preprocess, engine, postprocess), strict=True
    ):
        config.ensemble_scheduling.step.add(
            model_name=step_name(step, instances),
            model_version=1,
            input_map={name: name for name in inputs},
            output_map={name: name for name in outputs},
        )
    _write(repo, config)


def write_bound(repo: Path, fused: Prepared, instances: int) -> None:
    """It holds the fused model's graph, so both run one cached engine."""
    serving: Serving = replace(fused.manifest.serving, instances={"fused": instances})
    config = _config(bound_name(instances), _WHOLE, backend="python", max_batch_size=serving.max_batch)
    config.instance_group.add(kind="KIND_GPU" if serving.device == "gpu" else "KIND_CPU", count=instances)
    config.dynamic_batching.SetInParent()
    config.dynamic_batching.max_queue_delay_microseconds = serving.queue_delay_us
    folder = _write(repo, config, "Bound") / NETWORK_FOLDER
    folder.mkdir()
    dataclasses.replace(fused, manifest=replace(fused.manifest, serving=serving)).save(folder)


def _config(name: str, ports: Ports, **fields: object) -> Any:
    inputs, outputs = (
        [{"name": port, "data_type": _PORTS[port][0], "dims": _PORTS[port][1]} for port in side]
        for side in ports
    )
    return schema.ModelConfig(name=name, input=inputs, output=outputs, **fields)


def _write(repo: Path, config: Any, python_class: str | None = None) -> Path:
    folder: Path = repo / config.name / "1"
    folder.mkdir(parents=True)
    (folder.parent / "config.pbtxt").write_bytes(render(config))
    if python_class:
        (folder / "model.py").write_text(
            f"import sys\n\nsys.path.append({str(Path(__file__).resolve().parents[1])!a})\n"
            f"from comparison.rival_models import {python_class} as TritonPythonModel\n"
        )
    return folder
