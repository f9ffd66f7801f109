"""Joins a detector and a classifier into one model, and takes them apart again."""

from dataclasses import replace

from msgspec import structs

from boxwright.manifest import Graph, SecondStage
from boxwright_tools.prepared.prepared_model import Prepared

_PREFIX = "second_"  # on the classifier's files, which share a folder with the detector's


def joined(detector: Prepared, classifier: Prepared, class_ids: tuple[int, ...] | None) -> Prepared:
    """It is served as the detector says."""
    own = classifier.manifest
    steps = tuple(
        structs.replace(step, file=_PREFIX + step.file) for step in own.steps if isinstance(step, Graph)
    )
    stage = SecondStage(
        classifier=structs.replace(own.detector, network=steps),
        class_ids=class_ids,
        precision=own.precision,
        provenance=own.provenance,
    )
    model = structs.replace(detector.manifest.detector, second_stage=stage)
    graphs = detector.graphs | {_PREFIX + file: graph for file, graph in classifier.graphs.items()}
    return replace(detector, manifest=structs.replace(detector.manifest, model=model), graphs=graphs)


def apart(both: Prepared) -> tuple[Prepared, Prepared]:
    """The detector and the classifier, each a model of its own."""
    manifest, graphs = both.manifest, dict(both.graphs)
    stage = manifest.detector.second_stage
    assert stage
    steps = [step for step in stage.classifier.network if isinstance(step, Graph)]
    renamed = tuple(structs.replace(step, file=step.file.removeprefix(_PREFIX)) for step in steps)
    classifier = Prepared(
        structs.replace(
            manifest,
            model=structs.replace(stage.classifier, network=renamed),
            precision=stage.precision,
            provenance=stage.provenance or manifest.provenance,
        ),
        {new.file: graphs.pop(old.file) for old, new in zip(steps, renamed, strict=True)},
    )
    alone = structs.replace(manifest, model=structs.replace(manifest.detector, second_stage=None))
    return replace(both, manifest=alone, graphs=graphs), classifier
