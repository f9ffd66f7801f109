"""A model on its way into a repository, and the joining of a detector with its stages."""

import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx
from msgspec import structs

from boxwright.manifest import ChainStage, Detector, Graph, Manifest, Plan, write_manifest


@dataclass(frozen=True)
class Prepared:
    """A manifest and the files that its steps name, keyed by file name."""

    manifest: Manifest
    graphs: dict[str, onnx.ModelProto] = field(default_factory=dict)
    plans: dict[str, Path] = field(default_factory=dict)
    checked: bool = False  # whether a trial on pictures showed that its outputs are read correctly
    constants: dict[str, onnx.ModelProto] = field(default_factory=dict)  # the file of each `Shape`
    files: dict[str, bytes] = field(default_factory=dict)  # the manifest's `text_files`

    def save(self, folder: Path) -> None:
        """Write a model version, which the backend's pipelines can open, into an existing folder."""
        write_manifest(self.manifest, folder)
        for name, graph in (self.graphs | self.constants).items():
            onnx.save(graph, folder / name)
        for name, content in self.files.items():
            (folder / name).write_bytes(content)
        for name, plan in self.plans.items():
            shutil.copyfile(plan, folder / name)


def join_stage(chain: Prepared, stage: ChainStage, network: Prepared) -> Prepared:
    """`chain` with one more stage, which is `stage` with this network. It keeps one shape."""
    prefix, own = _prefix(len(chain.manifest.detector.stages)), network.manifest
    names = {file: prefix + file for file in network.graphs}
    model = structs.replace(_renamed(own.detector, names), shapes=())
    stage = structs.replace(stage, model=model, precision=own.precision, provenance=own.provenance)
    graphs = chain.graphs | {names[file]: graph for file, graph in network.graphs.items()}
    return _with_stages(chain, (*chain.manifest.detector.stages, stage), graphs)


def split_last_stage(chain: Prepared) -> tuple[Prepared, ChainStage, Prepared]:
    """What `join_stage` would make this chain of."""
    manifest, graphs = chain.manifest, dict(chain.graphs)
    *earlier, stage = manifest.detector.stages
    files = [step.file for step in stage.model.network if isinstance(step, Graph)]
    names = {file: file.removeprefix(_prefix(len(earlier))) for file in files}
    own = structs.replace(
        manifest,
        model=_renamed(stage.model, names),
        precision=stage.precision,
        provenance=stage.provenance or manifest.provenance,
    )
    network = Prepared(own, {names[file]: graphs.pop(file) for file in files})
    return _with_stages(chain, tuple(earlier), graphs), stage, network


def _prefix(number: int) -> str:
    """Starts the names of a stage's files, which share a folder with the others'."""
    return f"stage{number + 1}_"


def _renamed(model: Detector, names: dict[str, str]) -> Detector:
    steps = tuple(
        structs.replace(step, file=names[step.file]) if isinstance(step, Graph | Plan) else step
        for step in model.network
    )
    return structs.replace(model, network=steps)


def _with_stages(
    chain: Prepared, stages: tuple[ChainStage, ...], graphs: dict[str, onnx.ModelProto]
) -> Prepared:
    model = structs.replace(chain.manifest.detector, stages=stages)
    return replace(chain, manifest=structs.replace(chain.manifest, model=model), graphs=graphs)
