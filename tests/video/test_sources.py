"""Sources' names, their clocks, and which packets are kept for a new decoder."""

import pytest

from boxwright_client.video.decoding import RawPacket
from boxwright_client.video.history import History
from boxwright_client.video.sources import name_sources, parse_source
from boxwright_client.video.timeline import Timeline


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("rtsp://me:secret@127.0.0.1:554/live", "rtsp://127.0.0.1:554/live"),
        (" RTSP://me:se@cr/e?t@127.0.0.1/live\n", "rtsp://127.0.0.1/live"),
        ("http://127.0.0.1/video?user=me&key=sec@ret", "http://127.0.0.1/video"),
        ("https://me:secret@[::1]:8443/a.m3u8?token=se@cret", "https://[::1]:8443/a.m3u8"),
        (
            "rtsp://127.0.0.1/user=me&password=secret&channel=1",
            "rtsp://127.0.0.1/user=me&password=***&channel=1",
        ),
    ],
)
def test_a_name_has_no_password(url, name):
    source = parse_source(url)
    assert source.name == name and "secret" not in repr(source)


def test_sources_that_would_share_a_name_are_numbered():
    urls = [f"rtsp://127.0.0.1/live?channel={number}" for number in (1, 2)]
    assert list(name_sources([*urls, 0])) == [
        "rtsp://127.0.0.1/live",
        "rtsp://127.0.0.1/live (2)",
        "camera 0",
    ]


@pytest.mark.parametrize("jump", [-3_600_000_000, 3_600_000_000])
def test_a_cameras_clock_may_jump(jump):
    timeline = Timeline()
    own = [5_000_000 + 40_000 * number + (jump if number >= 3 else 0) for number in range(6)]
    placed = [timeline.place(time, time, 40_000, is_live=True) for time in own]
    assert placed[:3] == [0, 40_000, 80_000]
    assert 120_000 <= placed[3] < 5_000_000 and placed[5] - placed[3] == 80_000


@pytest.mark.parametrize("error", [-3_600_000_000, 3_600_000_000])
def test_a_cameras_stray_display_time_moves_no_other(error):
    timeline = Timeline()
    own = [5_000_000_000 + 40_000 * number for number in range(6)]
    placed = [timeline.place(time + error * (at == 3), time, 40_000, True) for at, time in enumerate(own)]
    assert placed[:3] + placed[4:] == [0, 40_000, 80_000, 160_000, 200_000]
    assert 80_000 < placed[3] < 5_000_000


def test_history_starts_at_the_newest_key_frame_that_has_been_reported():
    def times(parts):
        return [[packet.pts for packet in part] for part in parts]

    # An open group: frames 3 and 4 come after key frame 5, and need the group before.
    packets = [RawPacket(b"x", time, time in (0, 5)) for time in (0, 2, 1, 5, 3, 4, 7, 6)]
    history = History()
    history.add(packets[:5], [0, 1, 2])
    assert times(history.split()) == [[0, 2, 1], [5, 3]]
    history.add(packets[5:], [3, 4, 5])
    assert times(history.split()) == [[5, 3, 4], [7, 6]]
