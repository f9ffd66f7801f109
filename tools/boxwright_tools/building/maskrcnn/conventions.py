"""What differs between projects that train Mask R-CNN: the background class, and how masks are pasted."""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from boxwright.manifest import Detector, MaskKind
from boxwright_client.errors import BoxwrightError
from boxwright_tools.datasets.label_files import choose_labels
from boxwright_tools.repository.prepared_model import Prepared

_RULES: dict[str, MaskKind] = {"torchvision": "padded_box", "mmdetection": "box", "zoo": "whole_box"}


def labels_with_background(option: str | None, embedded: Sequence[str] | None, count: int) -> tuple[str, ...]:
    """`count` includes the background, which the user's list may name or leave out."""
    names = choose_labels(option, embedded, None)
    return ("background", *names) if len(names) == count - 1 else choose_labels(option, embedded, count)


def with_mask_rule(prepared: Prepared, rule: str) -> Prepared:
    if rule not in _RULES:
        raise BoxwrightError(f"the mask rule is one of {', '.join(_RULES)}, not {rule!r}")
    model = prepared.manifest.model
    if not isinstance(model, Detector) or model.masks not in _RULES.values():
        raise BoxwrightError("this model has no small Mask R-CNN masks to paste: leave out --mask-rule")
    model = structs.replace(model, masks=_RULES[rule])
    return replace(prepared, manifest=structs.replace(prepared.manifest, model=model))
