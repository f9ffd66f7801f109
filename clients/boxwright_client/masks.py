"""One picture's instance masks, kept run-length encoded until they are asked for."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from boxwright_client import rle


class Masks:
    """`masks[i]` decodes one mask to bool [H,W]; `numpy.asarray(masks)` decodes them all to [N,H,W]."""

    __slots__ = ("counts", "image_size")

    def __init__(self, counts: Iterable[bytes], image_size: tuple[int, int]) -> None:
        self.counts = tuple(counts)
        self.image_size = image_size

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, index: int) -> NDArray[np.bool_]:
        return rle.decode(self.counts[index], *self.image_size)

    def __iter__(self) -> Iterator[NDArray[np.bool_]]:
        return (self[index] for index in range(len(self)))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        stack = np.empty((len(self), *self.image_size), dtype=bool if dtype is None else dtype)
        for index, mask in enumerate(self):
            stack[index] = mask
        return stack

    def __repr__(self) -> str:
        return f"<{len(self)} masks of size {self.image_size}>"

    def crop(self, index: int) -> tuple[NDArray[np.bool_], int, int]:
        """One mask within its tight box, with the box's left and top. Costs that box's area alone."""
        return rle.decode_cropped(self.counts[index], *self.image_size)

    def polygons(self, index: int) -> list[NDArray[np.int32]]:
        """The outer outline of each piece of one mask, as [K,2] x, y of edge pixels. Holes are left out."""
        import cv2

        crop, left, top = self.crop(index)
        if not crop.size:
            return []
        pixels = np.ascontiguousarray(crop, dtype=np.uint8)
        outlines, _ = cv2.findContours(pixels, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=(left, top))
        return [np.asarray(outline, dtype=np.int32).reshape(-1, 2) for outline in outlines]

    def to_coco(self, index: int) -> dict[str, Any]:
        """One mask as a COCO `segmentation`, ready for JSON."""
        return {"size": list(self.image_size), "counts": self.counts[index].decode()}
