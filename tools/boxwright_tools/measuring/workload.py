"""The user's pictures, as perf_analyzer's input."""

from pathlib import Path

from boxwright.manifest import Limits
from boxwright.pictures import decode_picture
from boxwright_client.errors import BoxwrightError, InvalidInputError
from boxwright_client.pixel_values import ValueRange
from boxwright_tools.console import log
from boxwright_tools.datasets.image_files import list_images

# perf_analyzer reads its whole input at every start, and more pictures would tell nothing new.
_MOST_PICTURES = 500
_MOST_BYTES = 64_000_000


def read_pictures(folder: Path, value_range: ValueRange | None = None) -> list[bytes]:
    """A folder's first files. One refused request ends a measurement, so bad files are left out."""
    pictures: list[bytes] = []
    size = 0
    for path in list_images(folder):
        if len(pictures) == _MOST_PICTURES or size >= _MOST_BYTES:
            log.print(f"using the first {len(pictures)} images of {folder}")
            break
        content = path.read_bytes()
        try:
            decode_picture(content, Limits(value_range=value_range))
        except InvalidInputError as error:
            log.print(f"leaving out {path}: {error}")
            continue
        pictures.append(content)
        size += len(content)
    if not pictures:
        raise BoxwrightError(f"{folder} holds no image that can be decoded")
    return pictures
