"""An RTSP camera is read on a thread of its own, while another keeps the time."""

import threading
from contextlib import closing
from itertools import islice
from time import monotonic
from types import SimpleNamespace

import av.container.core
import pytest

from boxwright_client import InvalidInputError
from boxwright_client.video import demuxing
from boxwright_client.video.sources import parse_source
from boxwright_client.video.timeline import Timeline
from tests.support.waiting import wait_until
from tests.video import cameras


@pytest.fixture(scope="module")
def camera(tmp_path_factory):
    with cameras.relay(tmp_path_factory.mktemp("relay")) as camera_of, camera_of("rtsp", group=5) as one:
        cameras.wait_until_playing(one.url)
        yield one


def test_python_is_not_entered_for_each_read_of_the_socket(camera, monkeypatch):
    readings, packets = [], []
    with closing(demuxing.Demuxer(parse_source(camera.url), Timeline())) as demuxer:
        clock = SimpleNamespace(monotonic=lambda: readings.append(None) or monotonic())
        monkeypatch.setattr(av.container.core, "time", clock, raising=False)
        demuxer.relay(lambda given: packets.extend(islice(given, 30)))
    assert len(packets) == 30 and len(readings) < 60


def test_a_silent_camera_is_given_up_and_its_late_packets_go_nowhere(camera, monkeypatch):
    monkeypatch.setattr(demuxing, "SILENCE_S", 1)
    packets, threads = [], []

    def take(given):
        threads.append(threading.current_thread())
        for packet in given:
            packets.append(packet)
            camera.is_frozen = True

    with (
        closing(demuxing.Demuxer(parse_source(camera.url), Timeline())) as demuxer,
        pytest.raises(InvalidInputError, match="stopped sending frames"),
    ):
        demuxer.relay(take)
    count, camera.is_frozen = len(packets), False
    wait_until(lambda: not threads[0].is_alive())
    assert len(packets) == count > 0
