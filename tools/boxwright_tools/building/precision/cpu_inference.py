"""Runs a model's graphs on the CPU, through the server's own preprocessing, to see what is inside them."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import TensorProto, helper
from rich.progress import track

from boxwright.cpu.letterbox import letterbox
from boxwright.cpu.network import Arrays, CpuNetwork, open_session
from boxwright.cuda.engines import batch_limit
from boxwright.cuda.engines.shapes import made_up_inputs
from boxwright.geometry import place
from boxwright.manifest import Graph, Manifest, Tensors
from boxwright_client.contract import Parameters
from boxwright_client.errors import BoxwrightError
from boxwright_client.pixel_values import Pixels
from boxwright_tools.building.graphs import surgery
from boxwright_tools.building.graphs.builder import GraphBuilder
from boxwright_tools.building.precision.layers import Survey, TensorSummary, element_types
from boxwright_tools.console import log
from boxwright_tools.repository.prepared_model import Prepared

# With no threshold, a two-stage network's later graphs get boxes to work on.
_EVERYTHING = Parameters(score_threshold=0.0)
_Item = TypeVar("_Item")


def progress(items: Sequence[_Item], doing: str) -> Iterable[_Item]:
    if not log.is_terminal:
        log.print(f"{doing} ({len(items)})")
    return track(items, doing, console=log, transient=True, disable=not log.is_terminal)


@contextmanager
def saved(prepared: Prepared) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="boxwright-") as folder:
        prepared.save(Path(folder))
        yield Path(folder)


def run_all(prepared: Prepared, pictures: Iterable[Pixels], shape: int = 0) -> Iterator[Arrays]:
    """Every graph output for each picture in turn. A --tensors model gets one made-up input instead."""
    model = prepared.manifest.model
    if isinstance(model, Tensors):
        yield _run_tensors(prepared.graphs[model.network.file], prepared.manifest)
        return
    model = model.in_each_shape()[shape]
    with saved(prepared) as folder:
        network = CpuNetwork(model, folder)
    for picture in pictures:
        window = place(model.recipe, picture.shape[0], picture.shape[1]).window
        yield network.run_one(letterbox(picture, model.recipe), window, _EVERYTHING)


def watch(
    prepared: Prepared, tensors: Mapping[str, Sequence[str]], pictures: Iterable[Pixels]
) -> Iterator[Arrays]:
    """Yields the inner `tensors` for each picture, under their `qualified` names."""
    graphs = {file: surgery.copy_of(graph) for file, graph in prepared.graphs.items()}
    keys = []
    for file, names in tensors.items():
        for name in names:
            keys.append(qualified(file, name))
            graphs[file].graph.node.append(helper.make_node("Identity", [name], keys[-1:]))
            graphs[file].graph.output.append(onnx.ValueInfoProto(name=keys[-1]))
    for results in run_all(replace(prepared, graphs=graphs), pictures):
        yield {key: results[key] for key in keys}


def qualified(file: str, tensor: str) -> str:
    """A tensor's name across all of a model's graphs."""
    return f"{file}:{tensor}"


def survey(prepared: Prepared, pictures: Iterable[Pixels]) -> dict[str, Survey]:
    """The peak and shape of every FP32 tensor, by graph file."""
    probed, names = {}, {}
    surveys: dict[str, dict[str, TensorSummary]] = {}
    for file, graph in prepared.graphs.items():
        probed[file], names[file] = _with_probes(graph, file)
        weights = (weight for weight in graph.graph.initializer if weight.data_type == TensorProto.FLOAT)
        surveys[file] = {
            w.name: TensorSummary(_peak(onnx.numpy_helper.to_array(w)), tuple(w.dims)) for w in weights
        }
    for results in run_all(replace(prepared, graphs=probed), pictures):
        for file, found in surveys.items():
            for name in names[file]:
                probe = results[qualified(file, name)]
                peak = max(_peak(probe[:1]), found[name].peak if name in found else 0.0)
                found[name] = TensorSummary(peak, tuple(map(int, probe[1:])))
    return dict(surveys)


def _peak(values: np.ndarray[Any, Any]) -> float:
    peak = float(np.abs(values).max(initial=0))
    return np.inf if np.isnan(peak) else peak


def _with_probes(model: onnx.ModelProto, file: str) -> tuple[onnx.ModelProto, list[str]]:
    """A copy that also gives each FP32 tensor's peak followed by its shape, and those tensors' names."""
    types = element_types(model)
    probed = surgery.copy_of(model)
    made = [name for node in model.graph.node for name in node.output]
    given = [value.name for value in model.graph.input]
    names = [name for name in (*given, *made) if types.get(name) == TensorProto.FLOAT]
    builder = GraphBuilder(probed, f"{file}/probe/")
    one = builder.integers(1)
    # ONNX Runtime frees each tensor early only if the probes are added in reverse order, and each ends in a
    # node that its optimiser does not remove.
    for name in reversed(names):
        peak = builder.op("Reshape", builder.op("ReduceMax", builder.op("Abs", name), keepdims=0), one)
        shape = builder.cast(builder.op("Shape", name))
        probe = builder.op("Concat", peak, shape, axis=0, output=qualified(file, name))
        probed.graph.output.append(onnx.ValueInfoProto(name=probe))
    return probed, names


def _run_tensors(graph: onnx.ModelProto, manifest: Manifest) -> Arrays:
    step = manifest.steps[0]
    assert isinstance(step, Graph)
    feeds = made_up_inputs(graph, batch_limit(manifest, step), manifest.builder)
    try:
        session = open_session(graph.SerializeToString())
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(names, feeds), strict=True))
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise BoxwrightError(
            "cannot check this graph for FP16 overflow, as ONNX Runtime fails on a made-up input: "
            f"{' '.join(str(error).split()):.300}; leave out --precision to serve it unchanged"
        ) from error
