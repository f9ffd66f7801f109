"""What a caller gets from a video: its frames, and the count of what became of the others."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from boxwright_client.detections import Detections


@dataclass(frozen=True, slots=True, eq=False)
class VideoFrame:
    source: str  # its name, which holds no password
    index: int  # from 0; frames that were dropped, thinned or damaged leave gaps
    time: float  # seconds from the source's first frame, by its timestamps
    detections: Detections
    pixels: NDArray[np.uint8] | None = None  # upright RGB, if asked for


@dataclass(slots=True)
class SourceStatistics:
    """Up to date with the frames that the caller has been given."""

    frames: int = 0
    dropped: int = 0  # to keep up with a live source
    thinned: int = 0  # by `max_fps`
    damaged: int = 0  # frames lost to damaged packets
    reconnects: int = 0
    # These are known once it has opened.
    frame_rate: float = 0.0
    stated_frames: int = 0  # 0 where the source does not say
    is_live: bool = False
    has_ended: bool = False
    has_failed: bool = False  # it ended before its end, or was never read
