"""The text files of a YOLO dataset."""

from pathlib import Path

from boxwright_client.errors import BoxwrightError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BoxwrightError(f"{path} is not UTF-8 text; save it as UTF-8") from error
