"""Read a torchvision Mask R-CNN checkpoint into NumPy arrays, without running any code from it."""

import argparse
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright_client.errors import BoxwrightError

Array = NDArray[np.float32]

MASK_LOGITS = "roi_heads.mask_predictor.mask_fcn_logits"
_SAVE_HINT = "save it with torch.save(model.state_dict(), FILE)"
# Names from before torchvision 0.13, which its own COCO_V1 file still has.
_RENAMED = (
    (r"^(backbone\.fpn\.\w+_blocks\.\d)\.(weight|bias)$", r"\1.0.\2"),
    (r"^rpn\.head\.conv\.(weight|bias)$", r"rpn.head.conv.0.0.\1"),
    *((rf"^(roi_heads\.mask_head)\.mask_fcn{index + 1}\.", rf"\1.{index}.0.") for index in range(8)),
)
# Batch norm's epsilon is not saved. It is zero in torchvision's COCO_V1 file, whose SHA-256 starts with this.
_COCO_V1_SHA256 = "bf2d0c1e"


class Layer(NamedTuple):
    weight: Array
    bias: Array


class Weights:
    """Hands out layers by their torchvision names, and remembers which were never asked for."""

    def __init__(self, arrays: dict[str, Array], epsilon: float) -> None:
        self._arrays = arrays
        self._epsilon = epsilon
        self._unused = set(arrays)

    def has(self, layer: str) -> bool:
        return f"{layer}.weight" in self._arrays

    def numbered(self, pattern: str) -> range:
        """The numbers from 0 for which the layer `pattern.format(number)` exists."""
        count = 0
        while self.has(pattern.format(count)):
            count += 1
        return range(count)

    def layer(self, name: str, norm: str | None = None) -> Layer:
        """The layer `name`, with the batch norm `norm` folded in if the checkpoint has one."""
        weight = self._take(f"{name}.weight")
        has_bias = f"{name}.bias" in self._arrays
        bias = self._take(f"{name}.bias") if has_bias else np.zeros(len(weight), np.float32)
        if norm is None or not self.has(norm):
            return Layer(weight, bias)
        scale = self._take(f"{norm}.weight") / np.sqrt(self._take(f"{norm}.running_var") + self._epsilon)
        shifted = (bias - self._take(f"{norm}.running_mean")) * scale + self._take(f"{norm}.bias")
        return Layer(weight * scale[:, None, None, None], shifted)

    def statistics(self, norm: str) -> tuple[Array, Array]:
        """The running mean and variance of a batch norm."""
        return self._take(f"{norm}.running_mean"), self._take(f"{norm}.running_var")

    def require_all_used(self) -> None:
        """Raises if a weight was never used, because a missing layer would silently change the answers."""
        if self._unused:
            raise BoxwrightError(_unlike_torchvision(f"has the unknown weight {min(self._unused)!r}"))

    def _take(self, key: str) -> Array:
        if key not in self._arrays:
            raise BoxwrightError(_unlike_torchvision(f"lacks the weight {key!r}"))
        if not np.isfinite(self._arrays[key]).all():
            raise BoxwrightError(f"the checkpoint's {key!r} holds NaN or infinity: its training diverged")
        self._unused.discard(key)
        return self._arrays[key]


def _unlike_torchvision(difference: str) -> str:
    return (
        f"the checkpoint {difference}, so it is not torchvision's Mask R-CNN on a ResNet with batch norm; "
        "export it to ONNX and build that"
    )


def read_weights(path: Path, sha256: str) -> Weights:
    tensors = dict(_flatten(_load(path)))
    marker = f"{MASK_LOGITS}.weight"
    prefixes = [key.removesuffix(marker) for key in tensors if key.endswith(marker)]
    if not prefixes:
        raise BoxwrightError(
            f"{path} holds no torchvision Mask R-CNN, the only checkpoint that Boxwright reads; "
            "export the model to ONNX and build that"
        )
    if len(prefixes) > 1:
        names = ", ".join(repr(prefix.rstrip(".")) for prefix in prefixes)
        raise BoxwrightError(f"{path} holds several models ({names}); pick one and {_SAVE_HINT}")
    parts = tuple(prefixes[0] + part for part in ("backbone.", "rpn.", "roi_heads."))
    arrays = {
        _current_name(key.removeprefix(prefixes[0])): tensor.detach().float().numpy()
        for key, tensor in tensors.items()
        if key.startswith(parts) and not key.endswith(".num_batches_tracked")
    }
    return Weights(arrays, epsilon=0.0 if sha256.startswith(_COCO_V1_SHA256) else 1e-5)


def _load(path: Path) -> object:
    try:
        import torch
    except ImportError as error:
        raise BoxwrightError("reading a checkpoint needs torch: pip install 'boxwright[export]'") from error
    try:
        # torchvision's training script saves its command line beside the weights.
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file fails anywhere in the unpickler, with any type
        raise BoxwrightError(
            f"cannot read {path} as plain weights: it is damaged, or holds Python objects, which are never "
            f"loaded. For a torchvision Mask R-CNN, {_SAVE_HINT}; export any other model to ONNX"
        ) from error


def _flatten(content: object, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every tensor under its dotted path. An outer dictionary then becomes a prefix, as `module.` is."""
    if isinstance(content, Mapping):
        for key, value in content.items():
            yield from _flatten(value, f"{prefix}{key}.")
    elif hasattr(content, "detach"):
        yield prefix.removesuffix("."), content


def _current_name(key: str) -> str:
    for old, new in _RENAMED:
        key = re.sub(old, new, key)
    return key
