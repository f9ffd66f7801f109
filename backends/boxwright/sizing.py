"""How many lanes a runner opens, and how large their batches are. docs/speed.md has the measurements."""

import os
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from boxwright.manifest import ChainStage, Manifest, Serving
from boxwright_client.errors import BoxwrightError

CPU_WARM_UP_VARIABLE = "BOXWRIGHT_CPU_WARM_UP"
MIB = 1 << 20
# A GPU rounds a batch up to one of these sizes. More sizes start slower, and fewer waste more work.
_BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128)
# A detecting stage cannot choose how many objects it gets, and pays a picture's price for each empty slot.
_FURTHER_STAGE_SIZES = (6, 12)
# One lane decodes while another is in the network.
_FEWEST_LANES = 2
_MOST_LANES = 4
# Only this many lanes take batches that are under half full, which cost much the same whatever they hold. One
# lane decodes while another is in the network, and a third batch does better to wait and grow.
LIGHT_LANES = 2
# In a large network, this many empty slots cost more than a further batch does.
_COSTLY_PADDING = 4
_CORES_TO_SPARE_ONE = 8
# Further lanes fill the gaps between a small network's kernels. A large network leaves none.
_SMALL_NETWORK_LANE_BYTES = 400 * MIB
# In its 16:9 shape, even a large network takes no longer than decoding a 1080p picture does.
_LANES_WITH_SHAPES = 3
# nvJPEG keeps half as much again as the decoded pictures take.
_DECODER_SHARE = 1.5


class Lanes(NamedTuple):
    lanes: int
    batch: int


class Footprint(NamedTuple):
    """The GPU memory of a model, without its CUDA context."""

    shared_bytes: int  # weights and kernels
    slot_bytes: int  # tensors and working memory, for each image of each lane's batch
    has_shapes: bool = False

    def bytes_for(self, choice: Lanes, serving: Serving) -> int:
        """The most that the model takes, which is while every lane decodes large pictures."""
        decoding = int(_DECODER_SHARE * serving.limits.decode_budget_bytes)
        return self.shared_bytes + choice.lanes * (choice.batch * self.slot_bytes + decoding)


def warms_up(serving: Serving) -> bool:
    """On the CPU, a server for one command would spend longer on it than its first pictures would lose."""
    return serving.device == "gpu" or os.environ.get(CPU_WARM_UP_VARIABLE) != "off"


def cores() -> int:
    return len(os.sched_getaffinity(0))


def has_core_to_spare() -> bool:
    return cores() >= _CORES_TO_SPARE_ONE


def batch_sizes(largest: int, smallest: int = 1) -> list[int]:
    return [size for size in _BATCH_SIZES if smallest <= size < largest] + [largest]


def stage_batch_sizes(stage: ChainStage, lane_batch: int) -> list[int]:
    largest = stage.batch_for(lane_batch)
    further = () if stage.model.classifies else _FURTHER_STAGE_SIZES
    return sorted([*batch_sizes(largest), *(size for size in further if size < largest)])


def without_costly_padding(images: int, sizes: Sequence[int]) -> int:
    """How many of these images a large network should take, if it rounds a batch up to one of `sizes`."""
    above = bisect_left(sizes, images)
    return sizes[above - 1] if above and sizes[above] - images >= _COSTLY_PADDING else images


def with_one_lane(manifest: Manifest) -> Manifest:
    return replace(manifest, serving=replace(manifest.serving, lanes=1))


def cpu_lanes(serving: Serving) -> Lanes:
    return Lanes(serving.lanes or min(_FEWEST_LANES, cores()), serving.largest_lane_batch)


def usual_gpu_lanes(serving: Serving, footprint: Footprint) -> Lanes:
    """The lanes that the model gets when there is memory to spare."""
    batch = serving.largest_lane_batch
    is_small = batch * footprint.slot_bytes <= _SMALL_NETWORK_LANE_BYTES
    most = _MOST_LANES if is_small else _LANES_WITH_SHAPES if footprint.has_shapes else _FEWEST_LANES
    lanes = max(_FEWEST_LANES, min(most, cores()))
    return Lanes(serving.lanes or (1 if serving.target == "jetson" else lanes), batch)


def gpu_lanes(serving: Serving, footprint: Footprint, free_bytes: float) -> Lanes:
    """The usual lanes if they fit. Otherwise fewer lanes, then smaller batches, unless the user set them."""
    usual = usual_gpu_lanes(serving, footprint)
    counts = [usual.lanes] if serving.lanes else range(usual.lanes, 0, -1)
    batches = [usual.batch] if serving.lane_batch else batch_sizes(usual.batch)[::-1]
    choices = [Lanes(count, usual.batch) for count in counts] + [Lanes(counts[-1], size) for size in batches]
    for choice in choices:
        if footprint.bytes_for(choice, serving) <= free_bytes:
            return choice
    remedy = "lower --max-batch, --lanes or" if serving.lanes or serving.lane_batch else "lower"
    raise BoxwrightError(
        f"the model needs {footprint.bytes_for(choices[-1], serving) // MIB} MiB of GPU memory and "
        f"{max(0, int(free_bytes)) // MIB} MiB are free: free some, or {remedy} --decode-budget-bytes"
    )


def describe_shortfall(serving: Serving, footprint: Footprint, choice: Lanes) -> str | None:
    usual = usual_gpu_lanes(serving, footprint)
    if choice == usual:
        return None
    return (
        f"gets {choice.lanes} x {choice.batch} images at once for lack of GPU memory; "
        f"its usual {usual.lanes} x {usual.batch} need {footprint.bytes_for(usual, serving) // MIB} MiB"
    )
