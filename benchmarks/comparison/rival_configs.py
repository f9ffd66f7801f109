"""Writes the rivals into a model repository."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from tritonclient.grpc import model_config_pb2 as schema

from boxwright.manifest import CANDIDATES, PIXELS, read_manifest
from boxwright_client import contract
from boxwright_tools.prepared import Prepared
from boxwright_tools.repository import publish
from boxwright_tools.repository.configs import render
from comparison.builds import SIDE
from comparison.names import NETWORK_PARAMETER, SIDE_PARAMETER, SOURCE_SIZE, STOCK_INPUT, STOCK_OUTPUT

_PORTS = {
    contract.IMAGE: ("TYPE_STRING", [1]),
    STOCK_INPUT: ("TYPE_FP32", [3, SIDE, SIDE]),
    STOCK_OUTPUT: ("TYPE_FP32", [-1, -1]),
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
STEPS = ("preprocess", "engine", "postprocess")
# What each rival's engine takes and gives.
_ENGINE_PORTS = {"usual": (STOCK_INPUT, STOCK_OUTPUT), "tuned": (PIXELS, CANDIDATES)}
_NOTHING_BATCH = 64


def step_name(step: str, instances: int) -> str:
    return f"x{instances}_{step}"


def ensemble_name(counts: Sequence[int]) -> str:
    return "_".join(["rival", *map(str, counts)])


def write_stock_engine(repo: Path, stock: Prepared, instances: int) -> None:
    serving = replace(stock.manifest.serving, instances={"tensors": instances})
    manifest = replace(stock.manifest, serving=serving)
    publish(repo, step_name("engine", instances), dataclasses.replace(stock, manifest=manifest))


def write_tuned_engine(repo: Path, network: Path, instances: int) -> None:
    serving, ports = read_manifest(network).serving, _step_ports("tuned", "engine")
    config = _config(
        step_name("engine", instances), ports, backend="python", max_batch_size=serving.max_batch
    )
    config.instance_group.add(kind="KIND_GPU" if serving.device == "gpu" else "KIND_CPU", count=instances)
    config.dynamic_batching.SetInParent()
    config.parameters[NETWORK_PARAMETER].string_value = str(network)
    _write(repo, config, "TunedEngine")


def write_python_step(repo: Path, rival: str, step: str, instances: int) -> None:
    """No dynamic batching: these steps work picture by picture, and a batch would leave instances idle."""
    config = _config(step_name(step, instances), _step_ports(rival, step), backend="python", max_batch_size=1)
    config.instance_group.add(kind="KIND_CPU", count=instances)
    config.parameters[SIDE_PARAMETER].string_value = str(SIDE)
    _write(repo, config, f"{rival.capitalize()}{step.capitalize()}")


def write_ensemble(repo: Path, rival: str, counts: Sequence[int]) -> str:
    config = _config(ensemble_name(counts), _WHOLE, platform="ensemble", max_batch_size=1)
    for step, instances in zip(STEPS, counts, strict=True):
        inputs, outputs = _step_ports(rival, step)
        config.ensemble_scheduling.step.add(
            model_name=step_name(step, instances),
            model_version=1,
            input_map={name: name for name in inputs},
            output_map={name: name for name in outputs},
        )
    _write(repo, config)
    return ensemble_name(counts)


def write_nothing(repo: Path, instances: int) -> None:
    config = _config("nothing", _WHOLE, backend="python", max_batch_size=_NOTHING_BATCH)
    config.instance_group.add(kind="KIND_CPU", count=instances)
    config.dynamic_batching.SetInParent()
    _write(repo, config, "Nothing")


def _step_ports(rival: str, step: str) -> Ports:
    taken, given = _ENGINE_PORTS[rival]
    ports: dict[str, Ports] = {
        "preprocess": ((contract.IMAGE,), (taken, SOURCE_SIZE)),
        "engine": ((taken,), (given,)),
        "postprocess": ((given, SOURCE_SIZE), contract.BOX_OUTPUTS),
    }
    return ports[step]


def _config(name: str, ports: Ports, **fields: object) -> Any:
    inputs, outputs = (
        [{"name": port, "data_type": _PORTS[port][0], "dims": _PORTS[port][1]} for port in side]
        for side in ports
    )
    return schema.ModelConfig(name=name, input=inputs, output=outputs, **fields)


def _write(repo: Path, config: Any, python_class: str | None = None) -> None:
    folder: Path = repo / config.name / "1"
    folder.mkdir(parents=True)
    (folder.parent / "config.pbtxt").write_bytes(render(config))
    if python_class:
        (folder / "model.py").write_text(
            f"import sys\n\nsys.path.append({str(Path(__file__).resolve().parents[1])!a})\n"
            f"from comparison.rival_models import {python_class} as TritonPythonModel\n"
        )
