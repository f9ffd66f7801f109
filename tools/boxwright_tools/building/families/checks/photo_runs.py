"""Runs a wrapped graph on one photo at a time, and defines the error that a failed check raises."""

from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from boxwright.cpu.letterbox import letterbox
from boxwright.geometry import place
from boxwright.manifest import CANDIDATES, PIXELS, WINDOW, Recipe
from boxwright_client.pixel_values import Pixels
from boxwright_tools.building.families.family import Correction
from boxwright_tools.building.graphs.shape_trace import as_run_errors, open_quietly

Rows = NDArray[np.float32]  # [A,6+F], as the manifest's CANDIDATES


class ReadingError(Exception):
    """A check failed. The message says what was seen and its likely cause, which `correction` may fix."""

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

    def candidates(self, canvas: PaddedPicture) -> Rows:
        rows: Rows = self.run(canvas)[CANDIDATES][0]
        return rows

    def run(self, canvas: PaddedPicture) -> dict[str, NDArray[Any]]:
        """All outputs for one picture. A fixed batch is filled with copies of the picture."""
        feeds: dict[str, NDArray[Any]] = {PIXELS: canvas.pixels, WINDOW: np.array(canvas.window, np.float32)}
        batch = {port.name: np.stack([feeds[port.name]] * self._batch) for port in self._session.get_inputs()}
        names = [port.name for port in self._session.get_outputs()]
        with as_run_errors():
            return dict(zip(names, self._session.run(names, batch), strict=True))
