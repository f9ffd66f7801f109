"""Puts the front and the family's head around an export."""

from typing import NamedTuple

import onnx

from boxwright.manifest import (
    CANDIDATES,
    COEFFICIENTS,
    PROTOTYPES,
    Detector,
    Graph,
    Manifest,
    Provenance,
    TensorSpec,
)
from boxwright_tools.families.head import Head, HeadBuilder
from boxwright_tools.families.identify import Identified
from boxwright_tools.graphs import editing
from boxwright_tools.graphs.batching import settle_shapes
from boxwright_tools.graphs.loading import stored_precision
from boxwright_tools.prepared import Prepared
from boxwright_tools.prepared.labels import choose_labels

GRAPH_FILE = "model.onnx"


class Wrapped(NamedTuple):
    model: onnx.ModelProto
    head: Head
    batched: bool


def wrap(found: Identified, labels_option: str | None, provenance: Provenance) -> Prepared:
    model, head, batched = wrap_graph(found)
    class_count = head.class_count or (len(found.labels) if found.labels else None)
    shapes = {output.name: editing.declared_shape(output)[1:] for output in model.graph.output}
    detector = Detector(
        recipe=found.recipe,
        network=(Graph(file=GRAPH_FILE, batched=batched),),
        outputs=tuple(TensorSpec(name, "float32", shape) for name, shape in shapes.items()),
        labels=choose_labels(labels_option, found.labels, class_count),
        nms=head.nms,
        masks="prototypes" if head.prototypes else None,
    )
    manifest = Manifest(model=detector, precision=stored_precision(model), provenance=provenance)
    return Prepared(manifest, {GRAPH_FILE: model})


def wrap_graph(found: Identified) -> Wrapped:
    model = found.export.with_front(found.recipe)
    builder = HeadBuilder(found.export, model)
    head = found.family.head(builder)
    results = {CANDIDATES: head.candidates, COEFFICIENTS: head.coefficients, PROTOTYPES: head.prototypes}
    names = {builder.exact.op("Identity", tensor): name for name, tensor in results.items() if tensor}
    editing.rename(model, names | {name: f"export/{name}" for name in names.values()})
    editing.keep_outputs(model, names.values())
    model, batched = settle_shapes(model, found.export.fixed_batch)
    return Wrapped(model, head, batched)
