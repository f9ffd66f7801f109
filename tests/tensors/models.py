"""Small graphs and engines for these tests."""

import json

import numpy as np
import onnx
import tritonclient.grpc
from tritonclient.utils import np_to_triton_dtype

from boxwright.cuda import engines
from boxwright.manifest import ShapeRange, TensorSpec
from boxwright_tools.building.graphs.surgery import declared_shape
from boxwright_tools.building.tensors.engine_ports import EnginePorts
from boxwright_tools.building.tensors.signature import Signature
from tests.support.graphs import parse_graph
from tests.support.server import arrays

NAMES = ("red", "grün 🍏", "it's blue")
HEADER = {
    "task": "detect",
    "stride": 32,
    "imgsz": [32, 64],
    "names": dict(enumerate(NAMES)),
    "args": {"half": False, "nms": True},
}
BOXES = np.array([[0, 0, 16, 16], [32, 8, 64, 32], [8, 8, 24, 24]], np.float32)


def save(folder, text, metadata=None, **constants):
    model = parse_graph(text, **constants)
    onnx.helper.set_model_props(model, metadata or {})
    path = folder / f"{model.graph.name}.onnx"
    onnx.save(model, path)
    return path


def end_to_end(batch="batch", element="float"):
    """Row c has BOXES[c], class c and channel c's largest value as its score. Only two rows count."""
    cast = {"float": 1, "float16": 10}[element]
    return parse_graph(
        f"""end_to_end ({element}[{batch},3,32,64] images) => (
            int32[{batch},1] num_dets, {element}[{batch},3,4] det_boxes,
            {element}[{batch},3] det_scores, int32[{batch},3] det_classes
        ) {{
            values = Cast<to=1>(images)
            scores = ReduceMax<axes=[2,3], keepdims=0>(values)
            best = ReduceMax<axes=[1]>(scores)
            nothing = Min(best, zero)
            count = Add(nothing, two)
            classes = Add(nothing, numbers)
            lifted = Unsqueeze(nothing, last_axis)
            corners = Add(lifted, boxes)
            num_dets = Cast<to=6>(count)
            det_boxes = Cast<to={cast}>(corners)
            det_scores = Cast<to={cast}>(scores)
            det_classes = Cast<to=6>(classes)
        }}""",
        zero=np.zeros((1, 1), np.float32),
        two=np.full((1, 1), 2, np.float32),
        numbers=np.arange(3, dtype=np.float32)[None],
        last_axis=np.array([2]),
        boxes=BOXES[None],
    )


def plan_of(model, max_batch=2):
    return engines.build_plan(model.SerializeToString(), max_batch)


def with_header(plan, header=HEADER):
    text = json.dumps(header).encode()
    return len(text).to_bytes(4, "little") + text + plan


def from_version(plan, version):
    return plan[:24] + bytes(version) + plan[28:]


def ports_of(model, batches=(1, 2)):
    """What TensorRT reports of this graph's engine, for tests without a GPU. A GPU test holds it to that."""

    def spec(value):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        return TensorSpec(value.name, dtype.name, declared_shape(value))

    def shape_range(shape):
        low, high = ((batch if shape[0] == -1 else shape[0], *shape[1:]) for batch in batches)
        return ShapeRange(low, high, high)

    signature = Signature(tuple(map(spec, model.graph.input)), tuple(map(spec, model.graph.output)))
    return EnginePorts(signature, {spec.name: shape_range(spec.shape) for spec in signature.inputs})


def call(server, name, **tensors):
    inputs = []
    for key, array in tensors.items():
        inputs.append(tritonclient.grpc.InferInput(key, array.shape, np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    with tritonclient.grpc.InferenceServerClient(server.grpc_url) as client:
        return arrays(client.infer(name, inputs, client_timeout=120))
