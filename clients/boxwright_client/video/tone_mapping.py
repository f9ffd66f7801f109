"""HDR as the ordinary pictures that detectors are trained on. The letterbox kernel does the same sums.

A signal becomes light (ITU-R BT.2100), with diffuse white at 1. Its primaries become BT.709's. Light above
a knee is then squeezed under 1, so that highlights keep some detail, and is coded for a BT.1886 display.
The curve is fixed: a frame's result depends on no other frame, and on no metadata.
"""

from functools import cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from boxwright_client.video.protocol import PQ

_WHITE_NITS = 203  # ITU-R BT.2408
_PQ_PEAK_NITS, _HLG_PEAK_NITS = 10_000, 1_000
_KNEE = 0.5
_GAMMA = 2.4
# The chromaticities of red, green and blue, by their number in ITU-T H.273. HDR's usual ones are BT.2020's.
_BT709 = ((0.64, 0.33), (0.3, 0.6), (0.15, 0.06))
_BT2020 = ((0.708, 0.292), (0.17, 0.797), (0.131, 0.046))
_PRIMARIES = {1: _BT709, 12: ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06))}
_D65 = (0.3127, 0.329)
_LEVELS = 1 << 16
# The table of codes is indexed by the root of the light, which gives the shadows enough of its entries.
_STEPS_A_ROOT = 4096
# Strips of this size stay in the processor's cache from one step to the next.
_STRIP_PIXELS = 1 << 15


def tone_map(signal: NDArray[Any], transfer: int, primaries: int) -> NDArray[np.uint8]:
    """From RGB [H,W,3] of 16 bits, in PQ or HLG."""
    lights, codes = _lights(transfer), _codes()
    matrix = to_bt709(primaries) * _STEPS_A_ROOT**2
    pixels = np.empty(signal.shape, np.uint8)
    rows = max(1, _STRIP_PIXELS // signal.shape[1])
    for top in range(0, len(signal), rows):
        light = cv2.transform(lights.take(signal[top : top + rows], mode="clip"), matrix)
        steps = np.sqrt(np.maximum(light, 0, out=light), out=light).astype(np.intp)
        codes.take(steps, out=pixels[top : top + rows], mode="clip")
    return pixels


@cache
def to_bt709(primaries: int) -> NDArray[np.float64]:
    """The [3,3] matrix that takes light there."""
    matrix = np.linalg.solve(_to_xyz(_BT709), _to_xyz(_PRIMARIES.get(primaries, _BT2020)))
    return np.asarray(matrix, np.float64)


def _to_xyz(chromaticities: tuple[tuple[float, float], ...]) -> NDArray[Any]:
    *colours, white = ([x / y, 1, (1 - x - y) / y] for x, y in (*chromaticities, _D65))
    columns = np.array(colours).T
    return np.asarray(columns * np.linalg.solve(columns, np.array(white)))


@cache
def _lights(transfer: int) -> NDArray[np.float32]:
    # FFmpeg makes 16 bits by shifting, so its white is 255 times 256.
    signal = np.minimum(np.arange(_LEVELS) / (255 * 256), 1)
    if transfer == PQ:
        power = signal ** (1 / 78.84375)
        ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
        nits = _PQ_PEAK_NITS * ratio ** (1 / 0.1593017578125)
    else:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        # The system gamma goes on each channel, not on the luminance, so that a table can hold it.
        nits = _HLG_PEAK_NITS * np.where(signal <= 0.5, signal**2 / 3, bright) ** 1.2
    return np.asarray(nits / _WHITE_NITS, np.float32)


@cache
def _codes() -> NDArray[np.uint8]:
    light = (np.arange(_LEVELS) / _STEPS_A_ROOT) ** 2
    excess = np.maximum(light - _KNEE, 0)
    squeezed = np.minimum(light, _KNEE) + (1 - _KNEE) * excess / (excess + 1 - _KNEE)
    return np.asarray(np.rint(255 * squeezed ** (1 / _GAMMA)), np.uint8)
