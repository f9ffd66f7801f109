"""Which files in a folder are pictures."""

from pathlib import Path

from boxwright_client.errors import BoxwrightError

IMAGE_SUFFIXES = frozenset({".bmp", ".jfif", ".jpe", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})


def list_images(folder: Path) -> list[Path]:
    """The pictures in `folder` and below it, sorted. There is at least one.

    Hidden files and folders are left out: they hold thumbnails, and macOS's `._photo.jpg` is no picture.
    """
    if not folder.is_dir():
        raise BoxwrightError(f"{folder} is not a folder")
    images = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in IMAGE_SUFFIXES
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and not path.is_dir()
    )
    if not images:
        raise BoxwrightError(f"{folder} holds no JPEG, PNG, WebP, BMP or TIFF pictures")
    return images
