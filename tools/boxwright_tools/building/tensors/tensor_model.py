"""A graph or engine that is served as it is: tensors in, tensors out."""

from pathlib import Path

from boxwright.manifest import BuilderOptions, Graph, Manifest, Plan, Serving, Tensors
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.graphs.onnx_file import GRAPH_FILE, load_onnx, metadata_of, stored_precision
from boxwright_tools.building.source_options import SourceOptions, provenance_of
from boxwright_tools.building.tensors.engine_file import PLAN_FILE, is_engine, read_engine_file
from boxwright_tools.building.tensors.engine_ports import read_ports
from boxwright_tools.building.tensors.graph_probe import GraphProbe
from boxwright_tools.building.tensors.shape_ranges import SIZE_KEY, at_usual_size, is_resizable_image
from boxwright_tools.building.tensors.signature import is_sized_by_values, read_signature, with_chosen_labels
from boxwright_tools.console import log
from boxwright_tools.repository.prepared_model import Prepared

_FAMILY = "tensors"


def prepare_tensors(path: Path, options: SourceOptions) -> Prepared:
    if options.family or options.recipe or options.value_range:
        raise BoxwrightError("--tensors does no preprocessing, so it takes neither --family nor recipe flags")
    return _prepare_engine(path, options) if is_engine(path) else _prepare_graph(path, options)


def _prepare_engine(path: Path, options: SourceOptions) -> Prepared:
    if options.size:
        raise BoxwrightError("--size cannot change an engine: it takes the sizes that it was built for")
    file = read_engine_file(path)
    metadata = with_chosen_labels(file.metadata, options)
    ports = read_ports(file.plan)
    inputs, outputs = ports.signature.as_served(ports.batched)
    network = Plan(file=PLAN_FILE, batched=ports.batched)
    manifest = Manifest(
        model=Tensors(network=network, inputs=inputs, outputs=outputs, metadata=metadata),
        serving=Serving(device="gpu", max_batch=ports.max_batch),
        builder=BuilderOptions(shapes=ports.ranges),
        provenance=provenance_of(path, _FAMILY),
    )
    return Prepared(manifest, plans={PLAN_FILE: file.plan})


def _prepare_graph(path: Path, options: SourceOptions) -> Prepared:
    graph = load_onnx(path)
    metadata = with_chosen_labels(metadata_of(graph), options)
    signature = read_signature(graph, path.name)
    if options.size:
        if not any(map(is_resizable_image, signature.inputs)):
            raise BoxwrightError(f"--size does not apply: {path.name} has no input of shape [B,C,-1,-1]")
        metadata[SIZE_KEY] = str(list(options.size))
    sized = [at_usual_size(spec, metadata) for spec in signature.inputs]
    batched = (
        signature.may_batch() and not is_sized_by_values(graph) and GraphProbe(graph).keeps_rows_apart(sized)
    )
    if not batched:
        log.print(f"{path.name} shows no batch axis that requests can share: each will run by itself")
    inputs, outputs = signature.as_served(batched)
    network = Graph(file=GRAPH_FILE, batched=batched)
    manifest = Manifest(
        model=Tensors(network=network, inputs=inputs, outputs=outputs, metadata=metadata),
        precision=stored_precision(graph),
        provenance=provenance_of(path, _FAMILY),
    )
    return Prepared(manifest, {GRAPH_FILE: graph})
