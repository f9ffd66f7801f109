"""Pictures of text, on which to check a reader. On a photo it is so unsure that rounding changes its text."""

import cv2
import numpy as np

from boxwright_client.pixel_values import Pixels

_TEXTS = ("KA482TX", "3579246", "HL73ERN", "MP9254F")


def text_pictures() -> list[Pixels]:
    """As many as there are photos."""
    pictures = [np.full((72, 320, 3), 235, np.uint8) for _ in _TEXTS]
    for picture, text in zip(pictures, _TEXTS, strict=True):
        cv2.putText(picture, text, (24, 55), cv2.FONT_HERSHEY_DUPLEX, 1.8, (20, 20, 20), 4, cv2.LINE_AA)
    return pictures
