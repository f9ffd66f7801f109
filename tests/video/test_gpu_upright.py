"""The kernel that cuts oriented boxes upright, against its reference."""

import numpy as np
import pytest

from boxwright.cpu.letterbox import cut_upright
from boxwright.geometry import Rectangle, Turn
from boxwright.pictures import DeviceFrame
from boxwright.workspace import Region

pytest.importorskip("cuda.bindings")

from boxwright.cuda.kernels.upright import UprightCutter
from boxwright.cuda.memory import DevicePicture
from boxwright.cuda.stream import CudaStream
from tests.video.nvdec_stand_in import semi_planar
from tests.video.test_gpu_frames import MATRICES, colourful_frame, uploaded


def test_an_oriented_box_is_cut_upright_from_a_frame_as_from_a_picture(gpu):
    stream, decoded = CudaStream(), colourful_frame("yuv420p", "ITU709", False)
    rgb = decoded.to_ndarray(format="rgb24")
    samples, pixels = uploaded(stream, semi_planar(decoded)), uploaded(stream, rgb)
    frame = DeviceFrame(samples.pointer, 300, 400, 1, MATRICES["ITU709"], False)
    cutter, area = UprightCutter(stream), Rectangle(100, 60, 200, 150)
    for picture, tolerance in ((DevicePicture(pixels.pointer, 300, 400), 1), (frame, 5)):
        for turn in (Turn(90.5, 70.0, 0.8, 0.6, 61, 20), Turn(100.0, 75.0, 0.28, -0.96, 240, 90)):
            cut = cutter.cut(Region(picture, *area, turn)).picture
            found = stream.read(cut.pointer, (*cut.shape, 3), np.uint8).astype(int)
            assert np.abs(found - cut_upright(rgb[60:210, 100:300], turn)).max() <= tolerance
