"""Opens a model's workspaces on the device that its manifest names. Only that device's code is imported."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from boxwright.manifest import Manifest
from boxwright.sizing import with_one_lane
from boxwright.workspace import Workspace
from boxwright_client.video.protocol import VideoParameters

if TYPE_CHECKING:
    from boxwright.video_codec import VideoCodec


def open_lanes(
    manifest: Manifest, folder: Path, gpu_index: int = 0, in_a_hurry: bool = False
) -> Iterator[Workspace]:
    """As many workspaces as suit this machine, each opened when it is asked for. They share the weights.

    In a hurry, they may give the same answers more slowly until they are refitted.
    """
    if manifest.serving.device == "gpu":
        from boxwright.cuda.workspace import open_cuda_lanes

        return open_cuda_lanes(manifest, folder, gpu_index, in_a_hurry)
    from boxwright.cpu.workspace import open_cpu_lanes

    return open_cpu_lanes(manifest, folder)


def open_workspace(manifest: Manifest, folder: Path, gpu_index: int = 0) -> Workspace:
    return next(open_lanes(with_one_lane(manifest), folder, gpu_index))


def open_video_codec(manifest: Manifest, gpu_index: int, parameters: VideoParameters) -> "VideoCodec":
    from boxwright.video_codec import SoftwareCodec, say_why_in_software

    is_on_gpu, reason = manifest.serving.device == "gpu", "the model is served on the CPU"
    if is_on_gpu:
        from boxwright.cuda.decoding import gpu_codec, nvdec_check

        if not (reason := nvdec_check.nvdec_fault(parameters.codec, gpu_index) or ""):
            return gpu_codec.GpuCodec(parameters, manifest.serving.limits, gpu_index)
    say_why_in_software(reason)
    codec = SoftwareCodec(parameters, manifest.serving.limits)
    codec.fallback = "unsupported" if is_on_gpu else None
    return codec
