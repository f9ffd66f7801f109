"""A camera's live view, made in its worker. Its video is decoded only while somebody keeps asking."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import NamedTuple

from boxwright_client.counting import Observation, Places
from boxwright_client.drawing import Canvas
from boxwright_client.video.camera_group import RunningCamera
from boxwright_client.video.conversion import RgbConverter
from boxwright_client.video.decoding import Decoded, PacketDecoder, open_software_codec
from boxwright_client.video.display import Display
from boxwright_client.video.packets import ROUNDING_S, Excerpt
from boxwright_client.video.protocol import MICROSECONDS
from boxwright_client.video.worker import Tell
from boxwright_tools.cameras.footage import Picture, Pixels, as_jpeg, cutter, placed
from boxwright_tools.detecting.video.overlay import Overlay, draw_shapes

_MOST_WIDTH = 1280
_IDLE_S = 5.0
# A decoder may hold a frame back until it has had packets this much later.
_REORDERING_S = 1.0


class _Request(NamedTuple):
    number: int
    time: float
    seen: Observation
    places: Places
    cut: Callable[[float, float], Excerpt | None]


_VIEWS: dict[RunningCamera, SimpleQueue[_Request]] = {}


@dataclass(frozen=True)
class LiveFrame:
    """Answers with the latest frame that was tracked, or with nothing if it has given that one already."""

    request: int

    def __call__(self, camera: RunningCamera, tell: Tell) -> None:
        if camera.seen is None or camera.record.health != "online":
            tell(Picture(self.request, None))
            return
        if (requests := _VIEWS.get(camera)) is None:
            requests = _VIEWS[camera] = SimpleQueue()
            threading.Thread(target=_serve, args=(camera, requests, tell), daemon=True).start()
        requests.put(_Request(self.request, camera.record.time, camera.seen, placed(camera), cutter(camera)))


def _serve(camera: RunningCamera, requests: SimpleQueue[_Request], tell: Tell) -> None:
    player, overlay = _Player(), Overlay(None)
    try:
        while True:
            request, jpeg = requests.get(timeout=_IDLE_S), None
            found, pixels = request.seen.detections, player.pixels(request.time, request.cut)
            if pixels is not None and pixels.shape[:2] == found.image_size:
                draw_shapes(Canvas(pixels), request.places.lines, request.places.zones)
                overlay.marks(found, request.time, None).draw(pixels)
                jpeg = as_jpeg(pixels, _MOST_WIDTH)
            tell(Picture(request.number, jpeg))
    except Empty:
        pass
    finally:
        del _VIEWS[camera]


class _Player:
    """Decodes each packet once, as it is asked for later and later frames."""

    def __init__(self) -> None:
        self._converter = RgbConverter()
        self._decoder: PacketDecoder | None = None
        self._frames: deque[Decoded] = deque()
        self._time, self._last_given = -_IDLE_S, 0

    def pixels(self, time: float, cut: Callable[[float, float], Excerpt | None]) -> Pixels | None:
        start = self._time if 0 <= time - self._time < _REORDERING_S else time
        if time == self._time or not (excerpt := cut(start, time + _REORDERING_S)):
            return None
        self._time, parameters, packets = time, excerpt.parameters, deque(excerpt.packets)
        if self._decoder and any(packet.pts == self._last_given for packet in packets):
            while packets.popleft().pts != self._last_given:
                pass
        else:
            self._decoder = PacketDecoder(open_software_codec(parameters), parameters.pixel_aspect)
            self._frames.clear()
        earliest = excerpt.origin + (time - ROUNDING_S) * MICROSECONDS
        while self._frames or packets:
            if not self._frames:
                self._last_given = packets[0].pts
                self._frames += self._decoder.decode(packets.popleft().to_av())
            elif (decoded := self._frames.popleft()).timestamp >= earliest and decoded.frame:
                display = Display(parameters.rotation, parameters.mirrored, decoded.pixel_aspect)
                return self._converter.shown(decoded.frame, display)
        return None
