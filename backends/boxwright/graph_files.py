"""Reads a step's ONNX graph. A network's shapes share one graph, so that its weights are stored once."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from boxwright.manifest import Graph

if TYPE_CHECKING:
    import onnx


class GraphFiles(NamedTuple):
    graph: Path
    constants: Path | None = None  # the file of the `Shape` in which it runs

    @classmethod
    def of(cls, folder: Path, step: Graph) -> "GraphFiles":
        return cls(folder / step.file, folder / step.constants if step.constants else None)

    def __str__(self) -> str:
        return f"{self.graph} with {self.constants.name}" if self.constants else str(self.graph)

    def read(self) -> Path | bytes:
        """The whole graph, as ONNX Runtime and TensorRT take it."""
        if self.constants is None:
            return self.graph
        return bytes(self.load().SerializeToString())

    def load(self) -> "onnx.ModelProto":
        import onnx  # here, because a warm start on a GPU has no use for it

        model = onnx.load(self.graph)
        if self.constants:
            put_in_shape(model, onnx.load(self.constants))
        return model


def put_in_shape(model: "onnx.ModelProto", shape: "onnx.ModelProto") -> None:
    """Replaces the model's inputs, outputs and constants with those of the same names in `shape`."""
    for field in ("input", "output", "initializer"):
        replacements = {entry.name: entry for entry in getattr(shape.graph, field)}
        for entry in getattr(model.graph, field):
            if entry.name in replacements:
                entry.CopyFrom(replacements[entry.name])
    del model.graph.value_info[:]
