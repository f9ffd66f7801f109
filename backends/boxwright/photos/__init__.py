"""The trial photos, for the checks that need real objects. `CREDITS.md` credits them."""

from pathlib import Path

PHOTO_FILES = tuple(sorted(Path(__file__).parent.glob("*.jpg")))
