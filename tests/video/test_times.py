"""A recording's times and rate, where the file misstates them."""

import random
import struct
from fractions import Fraction

import numpy as np
import pytest

from boxwright_client.video.recorded_times import RecordedTimes, Stamp
from tests.video.clips import RATE, copy_clip, number_in, write_clip

FRAMES = 24
STEP, SECOND = 40_000, 1_000_000
HOUR = 3600 * SECOND


def assert_evenly_timed(client, path, rate):
    run = client.detect_video("blobs", {"clip": path}, pixels=True, track=True)
    frames = list(run)
    assert [number_in(frame.detections) for frame in frames] == list(range(FRAMES))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(FRAMES) / rate, abs=0.002)
    assert frames[-1].detections.track_ids.tolist() == [1]
    assert run.statistics["clip"].frame_rate == pytest.approx(rate, rel=0.001)
    return run.statistics["clip"]


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("raw.h264", {}),
        ("b-frames.264", {"b_frames": 3}),
        ("raw.hevc", {"codec": "libx265", "b_frames": 3}),
        ("b-frames.asf", {"b_frames": 3}),
        ("program-stream.mpg", {"b_frames": 3}),
    ],
)
def test_a_stream_without_display_times_has_its_own_rate(client, tmp_path, name, form):
    assert_evenly_timed(client, write_clip(tmp_path / name, FRAMES, rate=10, **form), 10)


def test_max_fps_thins_a_raw_stream_as_it_does_a_container(client, tmp_path):
    path = write_clip(tmp_path / "clip.h264", FRAMES, rate=10, b_frames=3)
    assert [frame.index for frame in client.detect_video("blobs", path, max_fps=1)] == [0, 10, 20]


@pytest.mark.parametrize("b_frames", [0, 3])
def test_an_avi_that_states_its_clock_as_its_rate(client, tmp_path, b_frames):
    def tick_faster(stream):
        stream.time_base = Fraction(1, 50)

    source = write_clip(tmp_path / "clip.ts", FRAMES, rate=10, b_frames=b_frames)
    statistics = assert_evenly_timed(
        client, copy_clip(source, tmp_path / "clip.avi", prepare=tick_faster), 10
    )
    assert abs(statistics.stated_frames - FRAMES) <= 1


def test_a_matroska_file_that_misstates_its_rate(client, tmp_path):
    path = write_clip(tmp_path / "clip.mkv", FRAMES, rate=10, b_frames=2)
    true, false = (b"\x23\xe3\x83\x84" + struct.pack(">I", nanoseconds) for nanoseconds in (10**8, 4 * 10**7))
    assert true in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(true, false))
    assert assert_evenly_timed(client, path, 10).stated_frames == FRAMES


def test_a_raw_stream_that_was_copied_into_a_container(client, tmp_path):
    def time_in_decoding_order(number, packet):
        packet.pts = packet.dts = number * packet.duration

    source = write_clip(tmp_path / "clip.h264", FRAMES, rate=10, b_frames=3)
    assert_evenly_timed(client, copy_clip(source, tmp_path / "clip.mp4", time_in_decoding_order), 10)


def with_stray(path, number, seconds, fields):
    """Rewrites the times in that packet's header in an MPEG-TS file, as no muxer would."""
    content = bytearray(path.read_bytes())
    start = -1
    for _ in range(number + 1):
        start = content.index(b"\0\0\1\xe0", start + 1)
    has_dts = content[start + 7] & 0x40
    for at in {start + 9 + 5 * (field == "dts" and bool(has_dts)) for field in fields}:
        bits = int.from_bytes(content[at : at + 5], "big")
        ticks = (bits >> 33 & 7) << 30 | (bits >> 17 & 0x7FFF) << 15 | bits >> 1 & 0x7FFF
        ticks = (ticks + round(90_000 * seconds)) % (1 << 33)
        bits = (
            bits & 0xF100010001 | (ticks >> 30) << 33 | (ticks >> 15 & 0x7FFF) << 17 | (ticks & 0x7FFF) << 1
        )
        content[at : at + 5] = bits.to_bytes(5, "big")
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(
    ("number", "seconds", "fields", "b_frames"),
    [
        (13, 3600, ["pts", "dts"], 0),
        (13, 0.25, ["pts", "dts"], 0),
        (0, 3600, ["pts", "dts"], 0),
        (FRAMES - 1, 3600, ["pts", "dts"], 0),
        (11, 3600, ["pts"], 3),
        (10, -3600, ["pts", "dts"], 3),
        (12, 5, ["dts"], 3),
    ],
)
def test_a_stray_timestamp_changes_nothing(client, tmp_path, number, seconds, fields, b_frames):
    path = write_clip(tmp_path / "clip.ts", FRAMES, b_frames=b_frames)
    assert_evenly_timed(client, with_stray(path, number, seconds, fields), RATE)


def decoding_order(rng, count, b_frames):
    """Each packet's place in display order, and whether it is a key frame."""
    group, order = rng.choice([1, 10, 250]), []
    while (start := len(order)) < count:
        length = (
            min(rng.randint(0, b_frames), count - 1 - start, -(start + 1) % group) if start % group else 0
        )
        order.append((start + length, start % group == 0))
        order += [(place, False) for place in rng.sample(range(start, start + length), length)]
    return order


def mended(times, order, b_frames):
    stamps = (Stamp(time + 2 * HOUR, is_key, None) for time, (_, is_key) in zip(times, order, strict=True))
    return [time for _, time in RecordedTimes(stamps, 64, STEP, 10 * SECOND, b_frames > 0).starting_at(0)]


@pytest.mark.parametrize("b_frames", [0, 3, 16])
def test_uneven_times_and_pauses_are_kept(b_frames):
    rng = random.Random(1)
    for _ in range(30):
        order = decoding_order(rng, 100, b_frames)
        steps = rng.choices(
            [STEP, 2 * STEP, 5000, SECOND, HOUR], [rng.choice([5, 80, 800]), 6, 6, 3, 1], k=80
        )
        shown = np.cumsum([0, STEP, *steps, *[STEP] * 18]).tolist()
        times = [shown[place] for place, _ in order]
        assert mended(times, order, b_frames) == times


@pytest.mark.parametrize("b_frames", [0, 3])
@pytest.mark.parametrize("error", [HOUR, -HOUR, 3 * SECOND, -3 * SECOND])
def test_a_stray_is_put_back_wherever_it_is(b_frames, error):
    order = decoding_order(random.Random(5), 80, b_frames)
    times = [place * STEP for place, _ in order]
    # At either end, a few seconds may be a real pause.
    for stray in range(80) if abs(error) == HOUR else range(1, 75):
        wrong = [time + error * (at == stray) for at, time in enumerate(times)]
        assert mended(wrong, order, b_frames) == times, stray


@pytest.mark.parametrize("error", [HOUR, -HOUR])
def test_several_strays_in_a_row(error):
    order = decoding_order(random.Random(5), 80, 0)
    times = [place * STEP for place, _ in order]
    assert mended([time + error * (30 <= at < 35) for at, time in enumerate(times)], order, 0) == times


@pytest.mark.parametrize("b_frames", [0, 3])
@pytest.mark.parametrize("restart", [0, 35 * STEP, -HOUR])
def test_times_carry_on_when_the_clock_is_set_back(b_frames, restart):
    order = decoding_order(random.Random(5), 50, b_frames)
    times = [place * STEP for place, _ in order]
    found = mended(times + [time + restart for time in times], order * 2, b_frames)
    assert found == times + [time + 50 * STEP for time in times]
