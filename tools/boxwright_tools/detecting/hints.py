"""A word on stderr when a run's settings do not suit its pictures."""

from boxwright_client import ModelDescription
from boxwright_tools.console import log

_MOST_SHRINKING = 4


class TileHint:
    """It is given once in a run."""

    def __init__(self, model: ModelDescription, tile_size: int) -> None:
        self._input_size = None if tile_size or model.task == "classify" else model.input_size

    def check(self, name: str, image_size: tuple[int, int]) -> None:
        if self._input_size is None:
            return
        (height, width), (input_height, input_width) = image_size, self._input_size
        if (shrinking := max(height / input_height, width / input_width)) > _MOST_SHRINKING:
            log.print(
                f"note: {name} is {width}x{height}, so it is shrunk {shrinking:.1f} times to fit the"
                f" network's {input_width}x{input_height}; to find small objects,"
                f" try --tile {max(self._input_size)}"
            )
            self._input_size = None
