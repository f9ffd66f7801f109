"""A live source's packets, between the thread that reads them and the one that sends them."""

import threading
import time
from collections import deque
from typing import NamedTuple

from boxwright_client.video.decoding import Packet
from boxwright_client.video.demuxing import Demuxer
from boxwright_client.video.link import MOST_RUN_BYTES, Run
from boxwright_client.video.protocol import MICROSECONDS

# A frame that has waited this long is dropped, though it must still be decoded.
_STALE_S = 0.25
# After this long even decoding is behind, so everything before the newest key frame goes.
_HOPELESS_S = 2.0
_MOST_BYTES = 64 << 20
_MOST_RUN_PACKETS = 256
# A burst, such as an HLS segment, is due a little faster than it plays, so that a head start wears off.
_PACE = 0.9
_LONGEST_BURST_S = 12.0
# A request costs a process more than a frame does, so many cameras each send a few frames at a time.
_REQUESTS_A_SECOND = 150
_LONGEST_GATHERING_S = 0.1

_open: set["Backlog"] = set()


class _Waiting(NamedTuple):
    packet: Packet
    due: float


class Backlog:
    """It owns the demuxer, and closes it once `stop` is called or the source fails."""

    def __init__(self, demuxer: Demuxer) -> None:
        self.failure: Exception | None = None
        self._changed = threading.Condition()
        self._waiting: deque[_Waiting] = deque()
        self._bytes = 0
        self._discarded = 0
        self._needs_key_frame = self._has_ended = False
        self._due, self._latest = 0.0, 0
        self._taken_at = 0.0
        _open.add(self)
        threading.Thread(target=self._read, args=(demuxer,), name="boxwright-camera", daemon=True).start()

    def take(self, frames: int) -> tuple[Run, int]:
        """Wait for a run with at most `frames` to detect. Also how many packets were discarded before it."""
        turn = self._taken_at + min(len(_open) / _REQUESTS_A_SECOND, _LONGEST_GATHERING_S)
        if len(self._waiting) < frames and (early_s := turn - time.monotonic()) > 0:
            time.sleep(early_s)
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._has_ended)
            self._taken_at = time.monotonic()
            stale_before = self._taken_at - _STALE_S
            packets: list[Packet] = []
            fresh = nbytes = 0
            while (
                self._waiting
                and fresh < frames
                and nbytes < MOST_RUN_BYTES
                and len(packets) < _MOST_RUN_PACKETS
            ):
                packet, due = self._waiting.popleft()
                packets.append(packet)
                fresh += due >= stale_before
                nbytes += packet.size
            self._bytes -= nbytes
            discarded, self._discarded = self._discarded, 0
            newest = None if fresh == len(packets) else max(1, fresh)
            return Run(packets, newest, self._has_ended and not self._waiting), discarded

    def stop(self) -> None:
        _open.discard(self)
        with self._changed:
            self._has_ended = True
            self._changed.notify()

    def _read(self, demuxer: Demuxer) -> None:
        try:
            for packet in demuxer.packets():
                if self._has_ended:
                    break
                with self._changed:
                    self._add(packet)
                    self._changed.notify()
        except Exception as error:
            self.failure = error
        finally:
            self.stop()
            demuxer.close()

    def _add(self, packet: Packet) -> None:
        now, timestamp = time.monotonic(), packet.pts or 0
        played_s = max(0, timestamp - self._latest) / MICROSECONDS
        self._due = min(max(now, self._due + _PACE * played_s), now + _LONGEST_BURST_S)
        self._latest = max(self._latest, timestamp)
        is_hopeless = packet.is_keyframe and self._waiting and now - self._waiting[0].due > _HOPELESS_S
        if is_hopeless or self._bytes > _MOST_BYTES:
            self._discarded += len(self._waiting)
            self._waiting.clear()
            self._bytes, self._needs_key_frame = 0, True
        if self._needs_key_frame and not packet.is_keyframe:
            self._discarded += 1
            return
        self._needs_key_frame = False
        self._waiting.append(_Waiting(packet, self._due))
        self._bytes += packet.size
