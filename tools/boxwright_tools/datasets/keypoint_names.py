"""The names of keypoints: COCO's, their many spellings, and which are each other's mirror images."""

import re
from collections.abc import Sequence

_COCO_PAIRS = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
COCO = ("nose", *(f"{side}_{part}" for part in _COCO_PAIRS for side in ("left", "right")))
_SIDES = {"l": "left", "r": "right"}
_OTHER_SIDE = {"left": "right", "right": "left"}


def plain(names: Sequence[object]) -> list[str]:
    """Spells left_eye, LeftEye, L-eye and "eye left" alike. Empty if the names are numbers, or repeat."""
    spelt = []
    for name in names:
        words = re.findall(r"[^\W_]+", re.sub(r"(?<=.)(?=[A-Z][a-z])", " ", str(name)).casefold())
        words = sorted(
            (_SIDES.get(word, word) for word in words), key=lambda word: word not in _SIDES.values()
        )
        spelt.append("".join(words))
    return [] if all(map(str.isdigit, spelt)) or len(set(spelt)) < len(spelt) else spelt


def mirrored(names: Sequence[str]) -> list[int] | None:
    """Each point's place once a picture is flipped from left to right. None if the names do not tell."""
    own = plain(names)
    others = [re.sub("^(left|right)", lambda side: _OTHER_SIDE[side[0]], name) for name in own]
    return list(map(own.index, others)) if others != own and set(others) == set(own) else None
