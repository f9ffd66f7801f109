"""Projects paste Mask R-CNN masks differently, and a file does not always tell whose rule it needs."""

from dataclasses import replace

from msgspec import structs

from boxwright.manifest import Detector, MaskKind
from boxwright_client.errors import BoxwrightError
from boxwright_tools.prepared import Prepared

_RULES: dict[str, MaskKind] = {"torchvision": "padded_box", "mmdetection": "box", "zoo": "whole_box"}


def with_mask_rule(prepared: Prepared, rule: str) -> Prepared:
    if rule not in _RULES:
        raise BoxwrightError(f"the mask rule is one of {', '.join(_RULES)}, not {rule!r}")
    model = prepared.manifest.model
    if not isinstance(model, Detector) or model.masks not in _RULES.values():
        raise BoxwrightError("this model has no small Mask R-CNN masks to paste: leave out --mask-rule")
    model = structs.replace(model, masks=_RULES[rule])
    return replace(prepared, manifest=structs.replace(prepared.manifest, model=model))
