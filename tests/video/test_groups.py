"""Two decoders take turns at a recording's closed groups of pictures."""

import pytest

from boxwright.runner.video.stream import GroupCutter
from boxwright_client import DamagedVideoError
from tests.video.clips import damage_packet, number_in, packets_of, run_of, write_clip
from tests.video.test_files import assert_as_pictures

CLOSED_HEVC = {
    "codec": "libx265",
    "options": {"x265-params": "log-level=none:scenecut=0:pools=none:open-gop=0"},
}
OPEN_H264 = {"options": {"x264-params": "open-gop=1:scenecut=0:b-adapt=0"}}


@pytest.mark.parametrize(
    ("form", "parameters", "lengths"),
    [
        ({}, {"codec": "h264"}, [30, 30, 10]),
        (CLOSED_HEVC, {"codec": "hevc"}, [30, 30, 10]),
        (OPEN_H264, {"codec": "h264"}, [70]),
        ({"codec": "libx265"}, {"codec": "hevc"}, [70]),
        ({}, {"codec": "h264", "low_latency": True}, [70]),
        ({}, {"codec": "h264", "max_fps": 5}, [70]),
        ({}, {"codec": "h264", "newest": 1}, [70]),
    ],
)
def test_only_a_recording_is_cut_and_only_at_closed_groups(tmp_path, form, parameters, lengths):
    run = run_of(packets_of(write_clip(tmp_path / "clip.ts", 70, b_frames=3, **form)), **parameters)
    parts = list(GroupCutter(run.parameters).parts(run, may_cut=True))
    assert [len(part.packets) for part in parts] == lengths
    assert [packet for part in parts for packet in part.packets] == run.packets


@pytest.mark.parametrize("form", [{}, CLOSED_HEVC, OPEN_H264])
def test_the_frames_come_in_order_and_as_from_one_decoder(grpc_client, tmp_path, form):
    path = write_clip(tmp_path / "clip.mp4", 130, b_frames=3, **form)
    assert_as_pictures(grpc_client, list(grpc_client.detect_video("blobs", path)), path)


@pytest.mark.parametrize("damaged", [30, 35, 60])
def test_damage_in_either_decoders_turn_costs_only_its_group(grpc_client, tmp_path, damaged):
    path, problems = damage_packet(write_clip(tmp_path / "clip.mp4", 100), damaged), []
    frames = grpc_client.detect_video("blobs", path, on_problem=lambda _, each: problems.append(type(each)))
    sound = [*range(damaged), *range(damaged // 10 * 10 + 10, 100)]
    assert [(frame.index, number_in(frame.detections)) for frame in frames] == list(
        zip(sound, sound, strict=True)
    )
    assert problems == [DamagedVideoError]
