"""Runs an unchanged graph or engine in TensorRT."""

from pathlib import Path

from boxwright.cuda.engines import plan_for
from boxwright.cuda.engines.execution import Engine
from boxwright.cuda.engines.tensor_context import TensorContext
from boxwright.cuda.stream import CudaStream
from boxwright.manifest import Manifest, Tensors


class CudaTensorModel(TensorContext):
    def __init__(self, manifest: Manifest, folder: Path, gpu_index: int) -> None:
        assert isinstance(manifest.model, Tensors)
        stream = CudaStream(gpu_index)
        cached = plan_for(manifest, folder, manifest.model.network, stream.gpu)
        super().__init__(stream, Engine(cached, manifest.builder))
