"""Served rates of pose and of a classifier, each beside what it is held to."""

from dataclasses import replace
from pathlib import Path

from msgspec import structs

from benchmarks.study import Study, in_own_process
from boxwright.manifest import CANDIDATE_COLUMNS, CANDIDATES, TensorSpec, read_manifest
from boxwright_tools import repository
from boxwright_tools.building.graphs import surgery
from boxwright_tools.building.graphs.builder import HEAD, GraphBuilder
from boxwright_tools.measuring import workload
from boxwright_tools.repository.prepared_model import Prepared

_IN_FLIGHT = 32


def race(study: Study) -> None:
    """Pose is held to the same network giving only boxes, and the classifier to the detector."""
    builds = (
        {"detector": "ensemble", "classifier": "classifier"} if "classifier" in study.options.parts else {}
    )
    poses = ("pose", "pose-as-boxes") if "pose" in study.options.parts else ()
    if poses:
        with study.attempting("pose-as-boxes"):
            boxes_only = without_fields(repository.open_model(study.scratch / "pose", "pose"))
            repository.publish(study.scratch / "pose-as-boxes", "pose-as-boxes", boxes_only)
            builds |= {name: name for name in poses}
    servers = study.serve(*builds.values())
    loads = {
        title: workload.long_enough(
            study.load(servers[name], _IN_FLIGHT, study.options.seconds or 2),
            workload.probe(study.load(servers[name], 1), study.pictures[0])[1],
        )
        for title, name in builds.items()
        if name in servers
    }
    study.in_turns(loads, turns=5, back_and_forth=True)
    for name in poses if study.on_gpu else ():
        study.record(name, network_ms=in_own_process(_batch_ms, study.folder_of(name)))


def without_fields(prepared: Prepared) -> Prepared:
    """The same boxes and scores. The scores still depend on the fields, or their layers would be pruned."""
    ((file, model),) = prepared.graphs.items()
    own = prepared.manifest.detector
    count, width = own.outputs[0].shape
    surgery.rename(model, {CANDIDATES: "with_fields"})
    builder = GraphBuilder(model, HEAD)
    boxes, scores, classes, fields = (
        builder.slice("with_fields", 2, *span)
        for span in ((0, 4), (4, 5), (5, 6), (CANDIDATE_COLUMNS, width))
    )
    scores = builder.op("Min", scores, builder.op("Max", builder.reduce_max(fields, 2), 1.0))
    builder.op("Concat", boxes, scores, classes, axis=2, output=CANDIDATES)
    output = TensorSpec(CANDIDATES, "float32", (count, CANDIDATE_COLUMNS))
    surgery.replace_all(model.graph.output, [surgery.declare(output.name, output.dtype, output.shape)])
    boxes_only = structs.replace(own, fields=(), outputs=(output,))
    return replace(
        prepared, manifest=structs.replace(prepared.manifest, model=boxes_only), graphs={file: model}
    )


def _batch_ms(folder: Path) -> float:
    from boxwright.cuda.timing import time_network  # needs CUDA's packages

    manifest = read_manifest(folder)
    return round(1000 * time_network(manifest, folder, [manifest.serving.largest_lane_batch])[0], 3)
