"""Sources' names, their clocks, and which packets are kept for a new decoder."""

from types import SimpleNamespace

import pytest

from boxwright_client import InvalidInputError
from boxwright_client.video.decoding import RawPacket
from boxwright_client.video.packets import History
from boxwright_client.video.sources import expand_variables, name_sources, parse_source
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


@pytest.mark.parametrize(
    ("typed", "address"),
    [
        ("me:a#b?c/d@camera/live", "me:a%23b%3Fc%2Fd@camera/live"),
        ("me:p@ss/word@camera/live", "me:p%40ss%2Fword@camera/live"),
        ("me:1234/5@camera/live", "me:1234%2F5@camera/live"),
        ("me:a/b?c=d@10.0.0.2", "me:a%2Fb%3Fc=d@10.0.0.2"),
        ("me@example.com:a b@camera:554", "me%40example.com:a%20b@camera:554"),
        ("me:100%@camera/live", "me:100%25@camera/live"),
        ("me:a%41@camera/live", "me:a%2541@camera/live"),
        ("me:a%2541%40%C3%A9@camera/live", None),
        ("me:secret@10.0.0.2/video@2x/live", None),
        ("camera/video@2x/live", None),
        ("camera:80/live?user=me@example.com", None),
        ("camera/live?user=me&pass=a#b", "camera/live?user=me&pass=a%23b"),
    ],
)
def test_a_typed_password_is_escaped_once(typed, address):
    source = parse_source(f"rtsp://{typed}")
    assert source.address == f"rtsp://{address or typed}"
    assert parse_source(source.address) == source


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("rtsp://me:${SECRET}@${HOST}/live", "rtsp://me:a%2540%2F%23&@camera:554/live"),
        ("rtsp://me:#${SECRET}@camera/live", "rtsp://me:%23a%2540%2F%23&@camera/live"),
        (
            "rtmp://${HOST}/live?user=me@x&pass=${SECRET}",
            "rtmp://camera:554/live?user=me@x&pass=a%2540%2F%23%26",
        ),
        ("${WHOLE}", "rtsp://me:a%23b@camera/live"),
    ],
)
def test_a_password_from_a_variable_is_taken_literally(monkeypatch, text, address):
    for name, value in {
        "SECRET": "a%40/#&\n",
        "HOST": "camera:554",
        "WHOLE": "rtsp://me:a#b@camera/live",
    }.items():
        monkeypatch.setenv(name, value)
    assert parse_source(expand_variables(text)).address == address


@pytest.mark.parametrize(
    ("name", "problem"), [("absent.pem", "cannot read"), (__file__, "holds no certificate")]
)
def test_a_bad_ca_is_refused_at_once(tmp_path, name, problem):
    with pytest.raises(InvalidInputError, match=problem):
        parse_source("rtsps://camera/live", ca=tmp_path / name)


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


def test_a_camera_that_stalls_and_catches_up_keeps_its_own_times(monkeypatch):
    """FFmpeg gives the first packet after its timeout no time."""
    timeline, placed = Timeline(), []
    for number in range(60):
        clock = SimpleNamespace(monotonic=lambda now=1000 + number / 10 + 7 * (number >= 5): now)
        monkeypatch.setattr("boxwright_client.video.timeline.time", clock)
        own = None if number == 5 else 100_000 * number
        placed.append(timeline.place(own, own, 100_000, is_live=True))
    assert placed == [100_000 * number for number in range(60)]


def test_history_starts_at_the_newest_key_frame_that_has_been_reported():
    def times(parts):
        return [[packet.pts for packet in part] for part in parts]

    # An open group: frames 3 and 4 come after key frame 5, and need the group before.
    packets = [RawPacket(b"x", time, time in (0, 5)) for time in (0, 2, 1, 5, 3, 4, 7, 6)]
    history = History()
    history.add(packets[:5], [0, 1, 2])
    assert times(history.take()) == [[0, 2, 1], [5, 3]]
    history.add(packets, [3, 4, 5])
    assert times(history.take()) == [[5, 3, 4], [7, 6]]
