"""What a ready engine takes and gives. TensorRT tells this only once the engine is loaded on a GPU."""

from pathlib import Path
from typing import Any, NamedTuple

from boxwright.cuda.engines import load_engine
from boxwright.cuda.engines.tensorrt_api import load_tensorrt
from boxwright.cuda.probe import find_gpus
from boxwright.manifest import ShapeRange, TensorSpec
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.tensors.engine_file import read_engine_file
from boxwright_tools.building.tensors.signature import Signature, describe

# The rest of TensorRT's types, in lower case, are NumPy's names already.
_DTYPE_BY_TENSORRT_NAME = {"FLOAT": "float32", "HALF": "float16"}


class EnginePorts(NamedTuple):
    signature: Signature
    ranges: dict[str, ShapeRange]  # of each input, in the first optimisation profile

    @property
    def batched(self) -> bool:
        """Whether requests can share a batch. The engine must also take a lone request's batch of one."""
        return self.signature.may_batch() and all(found.smallest[0] <= 1 for found in self.ranges.values())

    @property
    def max_batch(self) -> int:
        return min(found.largest[0] for found in self.ranges.values()) if self.batched else 1


def read_ports(plan: Path) -> EnginePorts:
    _require_gpu(plan)
    trt = load_tensorrt()
    engine = load_engine(plan)
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
    for name in names:
        if engine.get_tensor_format(name) != trt.TensorFormat.LINEAR or engine.is_shape_inference_io(name):
            raise BoxwrightError(
                f"tensor {name!r} of {plan.name} is a shape tensor or has a vectorised format, "
                "which only Triton's TensorRT backend handles: build with --native"
            )
    signature = Signature(
        tuple(_spec(engine, name) for name in inputs),
        tuple(_spec(engine, name) for name in names if name not in inputs),
    )
    signature.check_servable(plan.name)
    return EnginePorts(signature, {spec.name: _range(engine, spec) for spec in signature.inputs})


def describe_engine(path: Path) -> list[str]:
    """Lines for `boxwright inspect`: all that can be learnt on this machine."""
    file = read_engine_file(path)
    lines = [f"engine built by TensorRT version {file.tensorrt_version}"]
    lines += [f"metadata {key}: {value}" for key, value in file.metadata.items()]
    try:
        ports = read_ports(file.plan)
    except BoxwrightError as error:
        return [*lines, f"tensors unknown: {error}"]
    for spec in ports.signature.inputs:
        found = ports.ranges[spec.name]
        span = f", from {list(found.smallest)} to {list(found.largest)}" if -1 in spec.shape else ""
        lines.append(f"input {describe(spec)}{span}")
    return lines + [f"output {describe(spec)}" for spec in ports.signature.outputs]


def _require_gpu(plan: Path) -> None:
    try:
        find_gpus()
    except BoxwrightError as error:
        raise BoxwrightError(
            f"TensorRT needs a GPU to read the tensors of {plan.name}, and there is none ({error}): "
            "do this on the machine that will serve it, or use the ONNX file that it was built from"
        ) from error


def _spec(engine: Any, name: str) -> TensorSpec:
    kind = engine.get_tensor_dtype(name).name
    dtype = _DTYPE_BY_TENSORRT_NAME.get(kind, kind.lower())
    return TensorSpec(name, dtype, tuple(engine.get_tensor_shape(name)))


def _range(engine: Any, spec: TensorSpec) -> ShapeRange:
    if -1 not in spec.shape:
        return ShapeRange(spec.shape, spec.shape, spec.shape)
    return ShapeRange(*(tuple(shape) for shape in engine.get_tensor_profile_shape(spec.name, 0)))
