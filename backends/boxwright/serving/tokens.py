"""Tokens, which pass between an ensemble's steps in place of tensors while the runner does the work.

A token names one picture's job and its runner. Clients can call a step directly, so it cannot be guessed.
It is ASCII, and so makes finite numbers in a tensor of any type.
"""

import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MARK = b"BWTK"
_DEVICE = slice(4, 8)
_TOKEN_BYTES = 32
_TOKEN = re.compile(_MARK + rb"\d{4}.{24}", re.DOTALL)


def new_token(device: int) -> bytes:
    return b"%b%04d%b" % (_MARK, device, os.urandom(12).hex().encode())


def device_of(token: bytes) -> int:
    return int(token[_DEVICE])


def to_tensor(tokens: Sequence[bytes]) -> NDArray[Any]:
    return np.ndarray((len(tokens), _TOKEN_BYTES), np.uint8, b"".join(tokens))


def from_tensor(values: NDArray[Any]) -> list[bytes] | None:
    """None for a real tensor."""
    if values.nbytes != _TOKEN_BYTES * len(values):
        return None
    tokens = _TOKEN.findall(values.tobytes())
    return tokens if len(tokens) == len(values) else None
