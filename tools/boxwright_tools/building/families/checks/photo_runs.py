"""Runs a wrapped graph on one photo at a time for the checks, and says what they report."""

from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from boxwright.cpu.letterbox import letterbox
from boxwright.geometry import place
from boxwright.manifest import PIXELS, WINDOW, Recipe
from boxwright_client.pixel_values import Pixels
from boxwright_tools.building.families.family import Correction
from boxwright_tools.building.graphs.shape_trace import open_quietly, run_error

Rows = NDArray[np.float32]  # [A,6+F], as the manifest's CANDIDATES


class ReadingError(Exception):
    """The message says what was seen and its likely cause. `correction` may put it right."""

    def __init__(self, message: str, correction: Correction | None = None) -> None:
        super().__init__(message)
        self.correction = correction


class PaddedPicture(NamedTuple):
    """A picture at the network's size."""

    pixels: Pixels
    window: tuple[int, int, int, int]


def canvas_of(picture: Pixels, recipe: Recipe) -> PaddedPicture:
    return PaddedPicture(letterbox(picture, recipe), place(recipe, *picture.shape[:2]).window)


class GraphRunner:
    def __init__(self, model: onnx.ModelProto, fixed_batch: int | None) -> None:
        self._batch = fixed_batch or 1
        self._session = open_quietly(model, onnxruntime.SessionOptions())

    def run(self, canvas: PaddedPicture) -> dict[str, NDArray[Any]]:
        """A fixed batch is filled with copies."""
        feeds: dict[str, NDArray[Any]] = {PIXELS: canvas.pixels, WINDOW: np.array(canvas.window, np.float32)}
        batch = {port.name: np.stack([feeds[port.name]] * self._batch) for port in self._session.get_inputs()}
        names = [port.name for port in self._session.get_outputs()]
        try:
            return dict(zip(names, self._session.run(names, batch), strict=True))
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise run_error(error) from error
