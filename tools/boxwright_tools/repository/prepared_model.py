"""A model on its way into a repository, and the joining of a detector with its second stage."""

import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx
from msgspec import structs

from boxwright.manifest import Graph, Manifest, SecondStage, write_manifest

# Starts the names of the classifier's files, which share a folder with the detector's.
_SECOND_STAGE_PREFIX = "second_"


@dataclass(frozen=True)
class Prepared:
    """A manifest and the files that its steps name, keyed by file name."""

    manifest: Manifest
    graphs: dict[str, onnx.ModelProto] = field(default_factory=dict)
    plans: dict[str, Path] = field(default_factory=dict)
    checked: bool = False  # whether a trial on pictures showed that its outputs are read correctly
    constants: dict[str, onnx.ModelProto] = field(default_factory=dict)  # the file of each `Shape`

    def save(self, folder: Path) -> None:
        """Write a model version, which the backend's pipelines can open, into an existing folder."""
        write_manifest(self.manifest, folder)
        for name, graph in (self.graphs | self.constants).items():
            onnx.save(graph, folder / name)
        for name, plan in self.plans.items():
            shutil.copyfile(plan, folder / name)


def join_stages(detector: Prepared, classifier: Prepared, class_ids: tuple[int, ...] | None) -> Prepared:
    """One model, with the classifier as its second stage and the detector's serving settings.

    `class_ids` are the detector's classes whose objects are classified. None means all of them.
    """
    original = classifier.manifest
    steps = tuple(
        structs.replace(step, file=_SECOND_STAGE_PREFIX + step.file)
        for step in original.steps
        if isinstance(step, Graph)
    )
    stage = SecondStage(
        classifier=structs.replace(original.detector, network=steps),
        class_ids=class_ids,
        precision=original.precision,
        provenance=original.provenance,
    )
    model = structs.replace(detector.manifest.detector, second_stage=stage)
    graphs = detector.graphs | {
        _SECOND_STAGE_PREFIX + file: graph for file, graph in classifier.graphs.items()
    }
    return replace(detector, manifest=structs.replace(detector.manifest, model=model), graphs=graphs)


def split_stages(both: Prepared) -> tuple[Prepared, Prepared]:
    """Splits a two-stage model into its detector and its classifier, each a model of its own."""
    manifest, graphs = both.manifest, dict(both.graphs)
    stage = manifest.detector.second_stage
    assert stage
    steps = [step for step in stage.classifier.network if isinstance(step, Graph)]
    renamed = tuple(
        structs.replace(step, file=step.file.removeprefix(_SECOND_STAGE_PREFIX)) for step in steps
    )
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
