"""A word on stderr when a run's settings do not suit its pictures, or a file is not read whole."""

from boxwright_client import ModelDescription
from boxwright_client.contract import Parameters
from boxwright_client.picture_files import count_pages
from boxwright_tools.console import log
from boxwright_tools.detecting.inputs import InputSource

_MOST_SHRINKING = 4


class Hints:
    """Each is given once in a run."""

    def __init__(self, model: ModelDescription, parameters: Parameters) -> None:
        self._input_size = None if parameters.tile_size or model.task == "classify" else model.input_size
        remedies = ["a higher --max-detections"] * ("max_detections" in parameters.chosen)
        remedies += ["smaller tiles" if parameters.tile_size else "--tile PIXELS"]
        self._cap_remedy: str | None = ", or ".join(remedies)

    def check_size(self, name: str, image_size: tuple[int, int]) -> None:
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

    def note_capped(self, name: str) -> None:
        if self._cap_remedy:
            log.print(
                f"warning: {name}: the answer is capped, so objects may be missing; "
                f"try {self._cap_remedy}, or ask for fewer with --classes or --score"
            )
            self._cap_remedy = None


def warn_of_further_pages(source: InputSource) -> None:
    # JPEGs come by the thousand each second, and a pipe cannot be read again.
    if source.name.lower().endswith((".jpg", ".jpeg")) or not source.path.is_file():
        return
    if (pages := count_pages(source.path)) > 1:
        log.print(
            f"warning: {source.name}: only the first of its {pages} pages is read; "
            "save each page as a file of its own"
        )
