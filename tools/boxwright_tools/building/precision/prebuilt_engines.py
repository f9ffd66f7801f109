"""Fills the engine cache for a repository, as its first start would."""

from collections.abc import Iterator
from pathlib import Path

from boxwright.cuda import engines
from boxwright.cuda.engines import tensorrt_api
from boxwright.cuda.probe import Gpu, find_gpus
from boxwright.devices import open_workspace
from boxwright.graph_files import GraphFiles
from boxwright.manifest import Detector, Graph, Manifest, read_manifest
from boxwright_client.errors import BoxwrightError
from boxwright_tools import repository
from boxwright_tools.console import log


def build_engines(repo: Path, name: str | None) -> Iterator[tuple[GraphFiles, Path]]:
    """Each graph with its cached plan, once for each kind of GPU in this machine."""
    names = repository.list_models(repo) if name is None else [name]
    manifests = {
        folder: read_manifest(folder) for folder in (repository.current_folder(repo, n) for n in names)
    }
    for_gpu = {folder: manifest for folder, manifest in manifests.items() if manifest.serving.device == "gpu"}
    if not for_gpu:
        subject = f"{repo} has no model" if name is None else f"{name} is not"
        raise BoxwrightError(
            f"{subject} built for a GPU, so there is no engine to make: build with --device gpu"
        )
    for gpu in _kinds_of_gpu():
        for folder, manifest in for_gpu.items():
            log.print(f"preparing {folder.parent.name} for {gpu.name if gpu else 'any GPU from Ampere on'}")
            yield from _build(folder, manifest, gpu)


def _kinds_of_gpu() -> list[Gpu | None]:
    is_rtx = tensorrt_api.is_rtx()
    try:
        return list({gpu.name: gpu for gpu in reversed(find_gpus())}.values())
    except BoxwrightError as error:
        if not is_rtx:
            raise BoxwrightError(
                f"{tensorrt_api.version()} builds only on the GPU that will serve: {error}"
            ) from error
        log.print(f"the server's first start will compile and check the engines, because {error}")
        return [None]


def _build(folder: Path, manifest: Manifest, gpu: Gpu | None) -> Iterator[tuple[GraphFiles, Path]]:
    if gpu:
        from boxwright.cuda.stream import CudaStream  # needs CUDA's packages

        CudaStream(gpu.index).activate()
    for step in (*manifest.steps, *manifest.shape_steps):
        if isinstance(step, Graph):
            yield GraphFiles.of(folder, step), engines.plan_for(manifest, folder, step, gpu).plan
    if gpu and isinstance(manifest.model, Detector):
        # Loading proves that the engines run here, and saves the kernels that TensorRT-RTX compiles.
        open_workspace(manifest, folder, gpu.index).close()
