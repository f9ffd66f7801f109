"""What a worker and the hub say to each other. The pictures lie in memory that both have mapped."""

import mmap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from boxwright.geometry import Placement
from boxwright.jpeg import JpegLayout
from boxwright.pictures import Picture
from boxwright.pipeline import Selected
from boxwright.refusal import Cause, RefusalError
from boxwright_client.contract import Thresholds

# Address space only: a page takes memory once it is written.
AREA_BYTES = 1 << 35
# The hub pins this much of it, so that the GPU fetches files by itself. A batch of 1080p JPEGs fits.
PINNED_BYTES = 32 << 20


class Parcel(NamedTuple):
    """A `Picture`, with the place of its content."""

    start: int
    stop: int
    frame_shape: tuple[int, ...] | None
    pixel_count: int
    is_plain_jpeg: bool
    orientation: int | None
    jpeg_layout: JpegLayout | None


class Order(NamedTuple):
    parcels: list[Parcel]
    thresholds: Sequence[Thresholds]
    want_masks: Sequence[bool]


class Refused(Struct):
    cause: Cause
    message: str


class Answer(Struct, tag=True):
    outcomes: list[Placement | Refused]
    kept: list[bytes]
    masks: Sequence[list[bytes] | None]
    stage_seconds: dict[str, float]
    decoder_fallbacks: int


class Failure(Struct, tag=True):
    traceback: str


def pack_pictures(pictures: Sequence[Picture], area: mmap.mmap) -> list[Parcel]:
    area.seek(0)
    parcels = []
    for picture in pictures:
        content, shape = picture.content, None
        if isinstance(content, np.ndarray):
            shape, content = content.shape, np.ascontiguousarray(content).data
        if area.tell() < PINNED_BYTES < area.tell() + memoryview(content).nbytes:
            area.seek(PINNED_BYTES)  # CUDA cannot copy from memory that is pinned only in part
        start = area.tell()
        area.write(content)
        parcels.append(Parcel(start, area.tell(), shape, *picture[1:]))
    return parcels


def unpack_pictures(parcels: Sequence[Parcel], area: memoryview) -> list[Picture]:
    """Nothing is copied."""
    pictures = []
    for parcel in parcels:
        view, shape = area[parcel.start : parcel.stop], parcel.frame_shape
        pictures.append(Picture(np.frombuffer(view, np.uint8).reshape(shape) if shape else view, *parcel[3:]))
    return pictures


def pack_answer(selected: Selected, stage_seconds: dict[str, float], decoder_fallbacks: int) -> Answer:
    outcomes = [
        Refused(outcome.cause, str(outcome)) if isinstance(outcome, RefusalError) else outcome
        for outcome in selected.outcomes
    ]
    kept = [rows.tobytes() for rows in selected.kept]
    return Answer(outcomes, kept, selected.masks, stage_seconds, decoder_fallbacks)


def unpack_answer(answer: Answer) -> Selected:
    outcomes = [
        RefusalError(outcome.cause, outcome.message) if isinstance(outcome, Refused) else outcome
        for outcome in answer.outcomes
    ]
    kept = [np.frombuffer(rows, np.float32).reshape(-1, 7) for rows in answer.kept]
    return Selected(outcomes, kept, answer.masks)
