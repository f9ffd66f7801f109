"""The video model as the stock `tritonclient` sees it, and its limits."""

import itertools
import json
import sys
from contextlib import closing, contextmanager

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from boxwright_client import InvalidInputError, ServerUnavailableError
from boxwright_client.grpc_transport import GrpcTransport
from boxwright_client.video.decoding import RawPacket
from boxwright_client.video.sequence import PacketSequence
from tests.support.programs import CHECKOUT, run
from tests.support.server import arrays
from tests.support.waiting import wait_until
from tests.video.clips import box_of, numbered, packets_of, write_clip
from tests.video.test_files import assert_as_pictures
from tests.video.watching import metric

_SEQUENCES = itertools.count(1)


@pytest.fixture(scope="module")
def packets(tmp_path_factory):
    return packets_of(write_clip(tmp_path_factory.mktemp("clip") / "clip.ts", 20))


@contextmanager
def sequence(server, model="blobs", protocol=tritonclient.grpc):
    url = server.grpc_url if protocol is tritonclient.grpc else server.http_url
    number, starts = next(_SEQUENCES), itertools.chain([True], itertools.repeat(False))

    def send(packets, end=False, times=None, **parameters):
        columns = [[packet[column] for packet in packets] for column in range(3)]
        inputs = [
            protocol.InferInput(name, [1, len(values)], datatype).set_data_from_numpy(
                np.array([values], dtype)
            )
            for name, datatype, dtype, values in [
                ("packets", "BYTES", object, columns[0]),
                ("packet_times", "INT64", np.int64, times or columns[1]),
                ("key_frames", "BOOL", bool, columns[2]),
            ]
        ]
        place = {"sequence_id": number, "sequence_start": next(starts), "sequence_end": end}
        given = {name: value for name, value in ({"codec": "h264"} | parameters).items() if value is not None}
        return arrays(client.infer(f"_{model}_v1_video", inputs, parameters=given, **place))

    with protocol.InferenceServerClient(url) as client:
        yield send


def test_the_example_needs_only_tritonclient(video_server, grpc_client, tmp_path):
    example = CHECKOUT / "clients/examples/video_tritonclient.py"
    assert "boxwright" not in example.read_text().split('"""')[2]
    path = write_clip(tmp_path / "clip.mp4", 12, b_frames=2, rotation=90, mirrored=True)
    lines = run(sys.executable, example, "blobs", path, video_server.grpc_url).splitlines()
    boxes = [frame.detections.boxes[0].round().tolist() for frame in grpc_client.detect_video("blobs", path)]
    assert lines == [f"{number / 25:.3f} red {boxes[number]}" for number in range(12)]


@pytest.mark.parametrize("protocol", [tritonclient.grpc, tritonclient.http])
def test_a_reply_accounts_for_every_frame(video_server, packets, protocol):
    broken = [*packets[:7], (b"", *packets[7][1:]), *packets[8:]]
    with sequence(video_server, protocol=protocol) as send:
        first, second, last = send(broken[:4], newest=1), send(broken[4:12]), send([], end=True)
    assert first["frame_fates"].tolist() == [[2, 2, 2, 0]]
    assert second["frame_fates"].tolist() == [[0, 0, 0, 3, 3, 3, 0, 0]]
    assert second["frame_times"].tolist() == [[time for _, time, _ in packets[4:12]]]
    assert second["det_boxes"].tolist() == [[[box_of(number)] for number in (4, 5, 6, 10, 11)]]
    assert (last["frame_times"].shape, last["det_boxes"].shape) == ((1, 0), (1, 0, 0, 4))


def test_packets_before_a_key_frame_and_junk_are_damage(video_server, packets):
    junk = np.random.default_rng(0).bytes(500)
    with sequence(video_server) as send:
        reply = send([*packets[5:7], (junk, packets[7][1], True), *packets[10:12]], end=True)
    assert reply["frame_fates"].tolist() == [[3, 3, 3, 0, 0]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"codec": None}, "a stream starts with the parameter codec"),
        ({"codec": "hls"}, "codec must be one of h264, hevc"),
        ({"mirrored": 1}, "mirrored must be true or false"),
        ({"pixel_aspect": 1000}, "pixel_aspect must be a number from 0.1 to 10"),
        ({"rotation": 45}, "rotation must be 0, 90, 180 or 270"),
        ({"newest": 33}, "newest must be a whole number from 0 to 32"),
        ({"max_fps": "fast"}, "max_fps must be a number above 0"),
        ({"url": "clip.mp4"}, "unknown parameter 'url'"),
        ({"classes": "cat"}, "cat"),
        ({"runs": "[{"}, "runs must be a JSON list of runs"),
        ({"runs": '[{"stream": 1, "packets": -2}]'}, "runs must be a JSON list of runs"),
        ({"runs": '[{"stream": 1, "packets": 3}]'}, "runs lists 3 packets, but 2 were sent"),
        ({"times": [1]}, "must have one shape"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(video_server, packets, change, message):
    with sequence(video_server) as send, pytest.raises(InferenceServerException, match=message) as raised:
        send(packets[:2], end=True, **change)
    assert raised.value.status() == "StatusCode.INVALID_ARGUMENT"


def runs_of(*entries):
    return json.dumps([dict(zip(("stream", "packets"), each[:2], strict=True)) | each[2] for each in entries])


def test_streams_share_a_sequence_and_fail_alone(video_server, packets):
    start, frames, errors = {"start": True}, {}, {}
    late = start | {"age": 60}
    bad = start | {"parameters": {"rotation": 45}}
    with sequence(video_server) as send:
        first = send(
            [*packets[:3], *packets[:2], *packets[:1]], runs=runs_of((1, 3, start), (2, 2, late), (3, 1, bad))
        )
        ends = runs_of((1, 1, {"end": True}), (2, 1, {"end": True}), (3, 0, {}))
        last = send([packets[3], packets[10]], end=True, runs=ends)
    for reply in (first, last):
        fates = iter(reply["frame_fates"][0].tolist())
        for run_ in json.loads(reply["runs"][0, 0]):
            frames.setdefault(run_["stream"], []).extend(itertools.islice(fates, run_["frames"]))
            errors.setdefault(run_["stream"], run_.get("error"))
    assert frames == {1: [0, 0, 0, 0], 2: [0, 2, 0], 3: []}
    assert errors == {1: None, 2: None, 3: "refused: rotation must be 0, 90, 180 or 270, not 45"}


def test_a_request_past_the_limit_ends_its_stream(video_server, packets):
    with sequence(video_server, "strict") as send:
        send(packets[:1])
        with pytest.raises(InferenceServerException, match="100,001 bytes, and the limit is 100,000"):
            send([(bytes(100_001), 0, False)])
        with pytest.raises(InferenceServerException, match="Start a new sequence at a key frame"):
            send(packets[1:2], end=True)


def test_streams_past_the_limit_are_refused_until_a_silent_one_is_freed(
    video_server, grpc_client, packets, tmp_path
):
    path = write_clip(tmp_path / "clip.mp4", 3)
    expired = metric(video_server, "video_streams_expired_total", "strict")
    with sequence(video_server, "strict") as one, sequence(video_server, "strict") as other:
        one(packets[:1]), other(packets[:1])
        wait_until(lambda: one([]) and other([]) and metric(video_server, "video_streams", "strict") == 2)
        with pytest.raises(ServerUnavailableError, match="its limit of 2 video streams"):
            list(grpc_client.detect_video("strict", path))
    wait_until(lambda: metric(video_server, "video_streams_expired_total", "strict") == expired + 2)
    wait_until(lambda: metric(video_server, "video_streams", "strict") == 0)
    assert len(list(grpc_client.detect_video("strict", path))) == 3


def test_a_caller_who_leaves_frees_the_decoder_at_once(video_server, grpc_client, tmp_path):
    path = write_clip(tmp_path / "clip.mp4", 200)
    expired = metric(video_server, "video_streams_expired_total", "strict")
    with grpc_client.detect_video("strict", path) as frames:
        next(frames)
        wait_until(lambda: metric(video_server, "video_streams", "strict") == 1)
    wait_until(lambda: metric(video_server, "video_streams", "strict") == 0)
    assert metric(video_server, "video_streams_expired_total", "strict") == expired


@pytest.mark.parametrize("codec", ["libx264", "libx265", "libvpx", "libvpx-vp9", "libsvtav1", "mpeg4"])
@pytest.mark.parametrize("size", [(130, 128), (720, 1280)])
def test_frames_past_the_pixel_limit_are_refused(grpc_client, tmp_path, codec, size):
    path = write_clip(tmp_path / "clip.mkv", numbered(1, size), codec=codec)
    with pytest.raises(InvalidInputError, match=r"its frames are .*the limit is 0.016384 megapixels"):
        list(grpc_client.detect_video("strict", path))


@pytest.mark.parametrize("keywords", [{}, {"masks": False}, {"tile_size": 64}, {"classes": {"red": 0.3}}])
def test_an_ensembles_frames_take_a_pictures_options(grpc_client, tmp_path, keywords):
    path = write_clip(tmp_path / "clip.mp4", 6)
    frames = list(grpc_client.detect_video("seg", path, **keywords))
    assert_as_pictures(grpc_client, frames, path, "seg", **keywords)
    assert (frames[0].detections.masks is not None) == keywords.get("masks", True)
    assert {"keypoints", "second"} <= frames[0].detections.to_dicts()[0].keys()


def test_with_an_older_repository_the_client_decodes(grpc_client, tmp_path):
    assert grpc_client.describe("fused").video_model is None
    path = write_clip(tmp_path / "clip.mp4", 6)
    assert_as_pictures(grpc_client, list(grpc_client.detect_video("fused", path)), path, "fused")


def test_clients_are_not_offered_the_video_models(grpc_client):
    assert [model.name for model in grpc_client.models()] == ["blobs", "fused", "heavy", "seg", "strict"]


def test_a_client_that_does_not_wait_for_answers_is_stopped(video_server, packets):
    transport = GrpcTransport(video_server.grpc_url, None)
    with closing(transport), closing(PacketSequence(transport, "_blobs_v1_video", (), 60)) as flood:
        for turn in range(100):
            later = [RawPacket(data, time + turn * 10**6, is_key) for data, time, is_key in packets]
            flood.send(later, {"codec": "h264"})
        with pytest.raises(InvalidInputError, match="may have 8 requests unanswered"):
            for _ in range(100):
                flood.receive()


def test_the_server_decodes_and_counts(video_server, grpc_client, tmp_path):
    def counts():
        return [metric(video_server, f"video_frames{fate}_total", "strict") for fate in ("", "_thinned")]

    wait_until(lambda: metric(video_server, "video_streams", "strict") == 0)
    before = counts()
    list(grpc_client.detect_video("strict", write_clip(tmp_path / "clip.mp4", 20), max_fps=5))
    wait_until(lambda: np.subtract(counts(), before)[1] == 16)
    assert np.subtract(counts(), before)[0] >= 4
