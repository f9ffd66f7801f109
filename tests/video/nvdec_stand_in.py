"""PyNvVideoCodec for the emulated GPU. It checks our use of memory and time, and proves nothing of NVDEC.

As in that library's source, frames come late, keep the first frame's size, have 32-bit timestamps, and are
overwritten by the next call. Only a call's first picture gets its timestamp, and with no latency none does.
Damage is concealed, and only printed.
"""

import ctypes
from collections import deque
from contextlib import suppress
from types import SimpleNamespace

import av
import numpy as np

from boxwright.cuda.driver import call, cu
from boxwright.cuda.memory import DeviceArray

_DELAY = 4
_DELIMITERS_BYTES = 12


def semi_planar(frame):
    """NV12, or P010 for a frame of ten bits."""
    is_deep = frame.format.name.endswith("10le")
    luma, *chroma = (
        np.frombuffer(plane, np.uint16 if is_deep else np.uint8).reshape(plane.height, -1)[:, : plane.width]
        for plane in frame.planes
    )
    samples = np.concatenate([luma.ravel(), np.stack(chroma, axis=2).ravel()])
    return samples << 6 if is_deep else samples


class _Decoder:
    def __init__(self, *, gpuid, codec, cudacontext, cudastream, usedevicememory, latency):
        self._context = av.CodecContext.create(codec, "r")
        self._stream, self._delay = cudastream, latency
        self._held, self._surfaces, self._size = deque(), [], None
        self._packets = []

    def Decode(self, data):
        if self._delay is None:
            return [self._show(frame, place) for place, frame in enumerate(self._as_decoded(data))]
        for place, packet in enumerate(self._pictures(data)):
            packet.pts = -1 if place else ctypes.c_int32(data.pts).value
            with suppress(av.FFmpegError):
                self._held += self._context.decode(packet)
        if not data.bsl:
            self._held += self._context.decode(None)
            self._context.flush_buffers()
        ready = len(self._held) - (self._delay if data.bsl else 0)
        return [self._show(self._held.popleft(), place) for place in range(ready)]

    def _as_decoded(self, data):
        """FFmpeg gives a frame at once only when it is flushed, so each is decoded from the start."""
        if not data.bsl:
            self._packets = []
        for packet in self._pictures(data):
            packet.pts = len(self._packets)
            self._packets.append(packet)
            context = av.CodecContext.create(self._context.name, "r")
            for frame in [frame for each in (*self._packets, None) for frame in context.decode(each)]:
                if frame.pts == packet.pts:
                    frame.pts = 0
                    yield frame

    def _pictures(self, data):
        parser = av.CodecContext.create(self._context.name, "r")
        parts = [*parser.parse(ctypes.string_at(data.bsl_data, data.bsl)), *parser.parse(None)]
        return [av.Packet(bytes(part)) for part in parts if part.size > _DELIMITERS_BYTES]

    def _show(self, frame, place):
        if frame.is_corrupt:
            ctypes.CDLL(None).printf(b"Decode Error occurred for picture %d\n", place)
        self._size = self._size or (frame.width, frame.height)
        samples = semi_planar(frame.reformat(*self._size))
        if place == len(self._surfaces):
            self._surfaces.append(DeviceArray(samples.shape, samples.dtype))
        pointer = self._surfaces[place].pointer
        call(cu.cuMemcpyAsync, pointer, samples.ctypes.data, samples.nbytes, self._stream)
        return SimpleNamespace(
            framesize=lambda: samples.nbytes, GetPtrToPlane=lambda plane: pointer, getPTS=lambda: frame.pts
        )


LIBRARY = SimpleNamespace(
    CreateDecoder=_Decoder,
    PacketData=SimpleNamespace,
    DisplayDecodeLatencyType=SimpleNamespace(NATIVE=_DELAY, LOW=0, ZERO=None),
    cudaVideoCodec=SimpleNamespace(H264="h264", HEVC="hevc"),
)
