"""The bound's hub: Boxwright's own, with lanes that skip the letterbox and NMS."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from boxwright.cuda.lanes import Lane, networks_of_lanes
from boxwright.geometry import Placement
from boxwright.hub.main import main
from boxwright.manifest import Manifest
from boxwright.pictures import Picture
from boxwright.refusal import RefusalError
from boxwright.workspace import Kept
from boxwright_client.contract import Thresholds

_ANYWHERE = Placement(1, 1, 1, 1, 0, 0)
_NOTHING = np.zeros((0, 7), np.float32)


class BareLane(Lane):
    def preprocess(self, pictures: Sequence[Picture]) -> list[Placement | RefusalError]:
        assert self._decoder is not None
        self.stream.activate()
        self._decoder.decode(pictures)
        return [_ANYWHERE] * len(pictures)

    def select(self, thresholds: Sequence[Thresholds]) -> list[Kept]:
        return [_NOTHING] * len(thresholds)


def open_bare_lanes(manifest: Manifest, folder: Path, gpu_index: int) -> list[BareLane]:
    return [BareLane(manifest, folder, shared) for shared in networks_of_lanes(manifest, folder, gpu_index)]


if __name__ == "__main__":
    main(open_bare_lanes)
