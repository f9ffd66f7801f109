"""Busy video made from photographs: a camera that pans over a mosaic of them."""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from boxwright.pictures import Pixels
from boxwright_client import Client

_ACROSS, _DOWN = 3, 2
_MARGIN = 1.15
_FRAMES_A_CIRCUIT = 300


def busiest(client: Client, model: str, photos: Sequence[Path]) -> list[Path]:
    """Those with the most objects that are large enough to be found at a third of their size."""
    counts = []
    for found in client.detect_many(model, photos, score_threshold=0.6, masks=False):
        sides = (found.boxes[:, 2:] - found.boxes[:, :2]).min(axis=1)
        counts.append(int((sides > max(found.image_size) / 12).sum()))
    return [photos[index] for index in np.argsort(counts, kind="stable")[-_ACROSS * _DOWN :]]


def panning(photos: Sequence[Path], frames: int, height: int = 1080, width: int = 1920) -> Iterator[Pixels]:
    cell = round(_MARGIN * width / _ACROSS), round(_MARGIN * height / _DOWN)
    cells = (
        np.asarray(ImageOps.fit(Image.open(path).convert("RGB"), cell)) for path in itertools.cycle(photos)
    )
    mosaic = np.vstack([np.hstack([next(cells) for _ in range(_ACROSS)]) for _ in range(_DOWN)])
    for number in range(frames):
        angle = 2 * math.pi * number / _FRAMES_A_CIRCUIT
        top = round((mosaic.shape[0] - height) * (1 + math.sin(angle)) / 2)
        left = round((mosaic.shape[1] - width) * (1 + math.cos(angle)) / 2)
        yield np.ascontiguousarray(mosaic[top : top + height, left : left + width])
