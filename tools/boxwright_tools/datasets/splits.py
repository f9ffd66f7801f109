"""The names that tools give to a dataset's parts."""

from collections.abc import Collection

from boxwright_client.errors import BoxwrightError
from boxwright_tools.datasets.coco import name_some

DEFAULT_SPLIT = "val"
_SPELLINGS = {"valid": "val", "validation": "val", "training": "train", "testing": "test"}


def is_usual_split(name: str) -> bool:
    return _usual_spelling(name) in _SPELLINGS.values()


def choose_split(wanted: str, splits: Collection[str], place: object) -> str:
    """Roboflow calls `val` `valid`, and CVAT calls it `Validation`. No other split ever stands in for it."""
    if wanted in splits:
        return wanted
    alike = [name for name in splits if _usual_spelling(name) == _usual_spelling(wanted)]
    if len(alike) != 1:
        choice = f"choose one of {name_some(list(splits))} with --split" if splits else "it has none at all"
        raise BoxwrightError(f"{place} has no split called {wanted!r}; {choice}")
    return alike[0]


def _usual_spelling(name: str) -> str:
    return _SPELLINGS.get(name.casefold(), name.casefold())
