"""What a device does to one batch. The CPU and CUDA paths each implement it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from boxwright.geometry import Placement, Rectangle, Turn, shape_for
from boxwright.manifest import CANDIDATES, Manifest
from boxwright.pictures import Picture
from boxwright.refusal import RefusalError
from boxwright.selection import leaves_objects_out, ran_out_of_rows
from boxwright.usage import Usage
from boxwright_client.contract import Parameters

# FP32 [K,7+F], best first: a row of CANDIDATES, with its row number before the fields.
Kept = NDArray[np.float32]


class DecodedPicture(Protocol):
    """An upright picture in its device's memory."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Starts with its height and width."""


class Region(msgspec.Struct, frozen=True):
    """What fills one slot: a whole picture, a tile, or an object for a stage."""

    picture: DecodedPicture
    left: int
    top: int
    width: int
    height: int
    turn: Turn | None = None  # only `queue_answers` follows it

    @property
    def area(self) -> Rectangle:
        return Rectangle(self.left, self.top, self.width, self.height)


def whole(picture: DecodedPicture) -> Region:
    shape = picture.shape
    return Region(picture, 0, 0, shape[1], shape[0])


class Workspace(ABC):
    """Holds a batch's tensors by name, one slot an image, until the next batch. For one thread at a time."""

    # False if it would pad a batch that is under half full, so that another lane had better take it.
    takes_light_batches = True

    def __init__(self, manifest: Manifest, slots: int) -> None:
        self.model = manifest.detector
        self.shapes = self.model.in_each_shape()
        self.networks = (*self.shapes, *(stage.model for stage in self.model.stages))
        self._recipes = tuple(detector.recipe for detector in self.shapes)
        self.shape, self.detector = 0, self.model  # the place in `networks`, and the network, of the batch
        self._timed_as = ""  # takes the place of each step's own name in the metrics
        self.serving = manifest.serving
        self.slots = slots
        self.usage = Usage()
        self._leaves_objects_out = list(map(leaves_objects_out, self.networks))

    def shape_for(self, height: int, width: int) -> int:
        """The number of the shape that a picture or region of this size takes."""
        return shape_for(self._recipes, height, width) if len(self._recipes) > 1 else 0

    def use_shape(self, shape: int) -> None:
        """Before a batch's slots are filled. All of its pictures have this shape."""
        self.shape, self.detector = shape, self.shapes[shape]

    @contextmanager
    def in_stage(self, number: int) -> Iterator[int]:
        """Meanwhile, the steps from `resample` on use this stage's network. It gives the stage's slots."""
        first = self.shape, self.detector
        self.shape, self._timed_as = len(self.shapes) + number, "second_stage"
        self.detector = self.networks[self.shape]
        try:
            yield self.model.stages[number].batch_for(self.slots)
        finally:
            (self.shape, self.detector), self._timed_as = first, ""

    def batch_size_for(self, waiting: int) -> int:
        """How many of the pictures that are waiting to take now."""
        return min(waiting, self.slots)

    @abstractmethod
    def preprocess(self, pictures: Sequence[Picture]) -> list[Placement | RefusalError]:
        """Decode and letterbox into PIXELS. A picture that fails keeps its slot, with any content."""

    def start_preprocessing(self, pictures: Sequence[Picture]) -> list[Placement | RefusalError]:
        """As `preprocess`, but it need not wait to learn which files are `damaged`."""
        return self.preprocess(pictures)

    def damaged(self) -> list[int]:
        """Once that batch is done: the slots whose results are void, as only the CPU can read their files."""
        return []

    @abstractmethod
    def decode(
        self, pictures: Sequence[Picture], provisional: bool = False
    ) -> Sequence[DecodedPicture | RefusalError]:
        """For pictures that are needed more than once. They are valid until the next are decoded.

        If `provisional`, it need not wait to learn which files are `damaged`.
        """

    @abstractmethod
    def resample(self, regions: Sequence[Region]) -> list[Placement]:
        """Letterbox into PIXELS, each region as if it were a picture."""

    @abstractmethod
    def infer(self, placements: Sequence[Placement], parameters: Sequence[Parameters]) -> None:
        """Run the network from PIXELS to CANDIDATES and any mask tensors."""

    @abstractmethod
    def select(self, parameters: Sequence[Parameters]) -> None:
        """Threshold and suppress CANDIDATES."""

    @abstractmethod
    def kept(self) -> list[Kept]:
        """Wait for `select`. The arrays are valid until the next batch."""

    @abstractmethod
    def masks(self, kept: Sequence[Kept], placements: Sequence[Placement]) -> list[list[bytes]]:
        """COCO RLE counts at source size, one for each kept row."""

    def queue_masks(
        self, placements: Sequence[Placement], wanted: Sequence[bool]
    ) -> Callable[[Sequence[Kept]], list[list[bytes]]]:
        """After `select`: start on the wanted images' masks. The function gives them, from their rows."""
        return lambda kept: self.masks(kept, placements)

    @abstractmethod
    def suppress(self, candidates: NDArray[np.float32], parameters: Parameters) -> NDArray[np.intp]:
        """NMS of [N,6] candidates, or [N,11] with oriented boxes: the row numbers to keep, best first."""

    @abstractmethod
    def queue_answers(self, regions: Sequence[Region], columns: range) -> Callable[[], NDArray[np.float32]]:
        """In a stage, for any number of regions.

        The function gives these columns of their CANDIDATES, as a row for each, until the next call.
        """

    @abstractmethod
    def write(self, name: str, values: Sequence[NDArray[Any]]) -> None:
        """Fill a tensor's first slots."""

    @abstractmethod
    def read(self, name: str, images: int) -> Sequence[NDArray[Any]]:
        """A tensor's first slots, in host memory."""

    def cut_short(self, parameters: Sequence[Parameters], kept: Sequence[Kept]) -> list[bool]:
        """After `kept`: the images for which the model may have left out what the request would keep."""
        if not self._leaves_objects_out[self.shape]:
            return [False] * len(kept)
        least_score = np.float32(self.detector.own_score_threshold or 0)
        return [
            bool(is_full or np.float32(asked.score_threshold) < least_score)
            and len(rows) < asked.max_detections
            for is_full, rows, asked in zip(self.ran_out_of_rows(parameters), kept, parameters, strict=True)
        ]

    def ran_out_of_rows(self, parameters: Sequence[Parameters]) -> list[bool]:
        return list(map(ran_out_of_rows, self.read(CANDIDATES, len(parameters)), parameters))

    def only_queues(self, pictures: Sequence[Picture]) -> bool:
        """Whether the steps from `preprocess` to `queue_masks` would only give the device work."""
        return False

    def is_idle(self) -> bool:
        """Whether the device has done what was queued."""
        return True

    def take_usage(self, total: Usage) -> Usage:
        """Between batches: move what has been counted to `total`."""
        return self.usage.move_to(total)

    def pinned(self, memory: memoryview) -> AbstractContextManager[None]:
        """While this lasts, the device reads pictures from `memory` faster. Any thread may call it."""
        return nullcontext()

    def prepare_refit(self) -> bool:
        """Whether `refit` can now make each lane faster. Any thread may call it, and it may take minutes."""
        return False

    def refit(self) -> None:
        """Between batches: take up what `prepare_refit` has made ready."""
        return

    @abstractmethod
    def release_spare_memory(self) -> None:
        """Between batches: give back what no batch has needed since the last call."""

    @abstractmethod
    def is_usable(self) -> bool:
        """After an error: whether the next batch can succeed in this process."""

    @abstractmethod
    def close(self) -> None: ...
