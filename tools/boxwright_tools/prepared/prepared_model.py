"""A model on its way from a source file to a repository."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from boxwright.manifest import Manifest, write_manifest


@dataclass(frozen=True)
class Prepared:
    """A manifest and the files that its steps name, keyed by file name."""

    manifest: Manifest
    graphs: dict[str, onnx.ModelProto] = field(default_factory=dict)
    plans: dict[str, Path] = field(default_factory=dict)
    checked: bool = False  # whether its outputs' meaning was tried on pictures

    def save(self, folder: Path) -> None:
        """Write a model version, which the backend's pipelines can open, into an existing folder."""
        write_manifest(self.manifest, folder)
        for name, graph in self.graphs.items():
            onnx.save(graph, folder / name)
        for name, plan in self.plans.items():
            shutil.copyfile(plan, folder / name)
