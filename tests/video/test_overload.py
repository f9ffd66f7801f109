"""Many cameras in one sequence, within the server's capacity and past it."""

import heapq
from collections import Counter, defaultdict, deque
from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest

from boxwright.runner.video.decoder import Shedder
from boxwright_client import InvalidInputError
from boxwright_client.video.decoding import RawPacket
from boxwright_client.video.multiplexer import Multiplexer
from boxwright_client.video.sequence import PacketSequence
from boxwright_client.video.sources import parse_source
from boxwright_client.video.updates import Ended, Frame, Online, Skipped, StreamSettings
from boxwright_client.wire import make_query
from tests.support.graphs import blob_picture
from tests.support.waiting import wait_until
from tests.video import cameras
from tests.video.clips import ORANGE, RATE, box_of, number_in

GROUP = 20


@pytest.fixture(scope="module")
def camera(tmp_path_factory):
    with cameras.relay(tmp_path_factory.mktemp("relay")) as camera_of, camera_of("rtsp", group=GROUP) as one:
        cameras.wait_until_playing(one.url)
        yield parse_source(one.url)


class Watcher:
    def __init__(self, client):
        self.streams, self.updates = Multiplexer(client._session), defaultdict(list)

    def add(self, source, model="blobs", parameters=None, **settings):
        return self.streams.add(
            source, StreamSettings(make_query(model, parameters or {}, False), **settings)
        )

    def of(self, stream, kind):
        return [update for update in self.updates[stream] if isinstance(update, kind)]

    def until(self, condition):
        def is_met():
            for update in self.streams.poll(0.1):
                self.updates[update.stream].append(update)
            return condition()

        wait_until(is_met)

    def close(self):
        self.streams.close()


@pytest.fixture
def watcher(grpc_client):
    with closing(Watcher(grpc_client)) as opened:
        yield opened


def test_cameras_share_requests_and_keep_their_own_settings_and_faults(watcher, camera, monkeypatch):
    requests, send = [], PacketSequence.send
    monkeypatch.setattr(
        PacketSequence, "send", lambda *given, **end: requests.append(given) or send(*given, **end)
    )
    plain = [watcher.add(camera) for _ in range(6)]
    blind, thin = watcher.add(camera, parameters={"classes": "blue"}), watcher.add(camera, max_fps=5)
    watcher.until(lambda: watcher.of(blind, Frame))
    wrong = watcher.add(camera, parameters={"classes": "cat"})
    watcher.until(lambda: all(len(watcher.of(each, Frame)) > 40 for each in [*plain, blind]))
    for stream in plain:
        first, *later = watcher.of(stream, Frame)[-20:]
        assert [type(update) for update in watcher.updates[stream][:2]] == [Online, Frame]
        for frame in later:
            assert (
                number_in(frame.detections) - number_in(first.detections)
            ) % 400 == frame.index - first.index
    assert not any(len(frame.detections) for frame in watcher.of(blind, Frame))
    assert sum(each.thinned for each in watcher.of(thin, Skipped)) > 2 * len(watcher.of(thin, Frame)) > 0
    ((_, error),) = watcher.of(wrong, Ended)
    assert isinstance(error, InvalidInputError) and "cat" in str(error)
    assert len({sequence for sequence, *_ in requests}) == 1
    assert sum(len(packets) for _, packets, *_ in requests) > 3 * len(requests)


def test_past_capacity_each_camera_gets_its_share_in_whole_stretches(watcher, camera):
    def dropped(stream):
        return sum(each.dropped for each in watcher.of(stream, Skipped))

    def resumed(stream):
        pairs = pairwise(watcher.of(stream, Frame))
        return [later.index for earlier, later in pairs if later.index > earlier.index + 1]

    lasting = [watcher.add(camera, "heavy", max_fps=0.5) for _ in range(4)]
    extra = [watcher.add(camera, "heavy") for _ in range(6)]
    watcher.until(lambda: all(map(dropped, extra)))
    watcher.updates.clear()
    watcher.until(
        lambda: sum(len(watcher.of(each, Frame)) for each in extra) > 80 and all(map(resumed, extra))
    )
    shares = [len(watcher.of(each, Frame)) for each in extra]
    assert min(shares) >= np.mean(shares) / 2
    for stream in extra:
        assert all(index % GROUP == 0 for index in resumed(stream))
        assert watcher.of(stream, Skipped)[-1].limit == "network"
        watcher.streams.remove(stream)

    def is_whole_again(stream):
        latest = watcher.of(stream, Skipped)[-15:]
        return len(latest) == 15 and not any(each.dropped for each in latest)

    watcher.updates.clear()
    watcher.until(lambda: all(map(is_whole_again, lasting)))


def frames_answered(camera_count, capacity, spread_s, seconds=60, rate=30, group=60):
    """Each camera's, from a server that gives them turns and spends nothing on a frame that it sheds."""
    arrivals = [(spread_s * camera / camera_count, camera, 0) for camera in range(camera_count)]
    shedders, queues = defaultdict(Shedder), defaultdict(deque)
    turns, answered, now = deque(), Counter(), 0.0
    while now < seconds:
        now = now if turns else max(now, arrivals[0][0])
        while arrivals[0][0] <= now:
            due, camera, number = arrivals[0]
            heapq.heapreplace(arrivals, (due + 1 / rate, camera, number + 1))
            turns += [] if queues[camera] else [camera]
            queues[camera].append((due, RawPacket(b"", number * 10**6 // rate, number % group == 0)))
        queue = queues[camera := turns.popleft()]
        while queue:
            due, packet = queue.popleft()
            if shedders[camera].judge(packet, now - due) == "decode":
                answered[camera] += 1
                now += 1 / capacity
                break
        turns += [camera] if queue else []
    return [answered[camera] for camera in range(camera_count)]


@pytest.mark.parametrize("spread_s", [0, 0.3, 2], ids=["key frames together", "close", "spread"])
@pytest.mark.parametrize("camera_count", [9, 11, 15, 20, 60])
def test_shedding_keeps_the_server_busy_and_is_fair(camera_count, spread_s):
    answered = frames_answered(camera_count, 300, spread_s, seconds=30)
    assert sum(answered) > 0.93 * min(300, 30 * camera_count) * 30
    assert min(answered) > 0.75 * np.mean(answered)


def test_a_snapshot_and_a_clip_are_cut_from_the_recent_packets(watcher, camera):
    stream = watcher.add(camera, keep_s=0.5)
    watcher.until(lambda: watcher.of(stream, Frame) and watcher.of(stream, Frame)[-1].index > 3 * GROUP)
    frame = watcher.of(stream, Frame)[-1]
    excerpt = stream.excerpt(frame.time - 0.1, frame.time)
    assert excerpt.packets[0].is_keyframe and excerpt.packets[-1].pts == excerpt.origin + round(
        frame.time * 1e6
    )
    shown = blob_picture(96, 128, (box_of(number_in(frame.detections)), ORANGE))
    assert np.abs(excerpt.pixels(frame.time).astype(int) - shown).mean() < 2
    assert stream.excerpt(0, 1 / RATE) is None
