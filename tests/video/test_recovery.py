"""Streams that lose their camera, their model's version, their runner or their server."""

import itertools
import os
import signal
import time
from contextlib import contextmanager

import psutil
import pytest

from boxwright.manifest import Serving
from boxwright_client import Client
from boxwright_tools.measuring.server_metrics import gpu_memory_mib_of
from boxwright_tools.repository import publish
from tests.support.graphs import blob_detector
from tests.support.processes import is_gone, runners_of
from tests.support.server import serving
from tests.support.waiting import wait_until
from tests.video import cameras
from tests.video.clips import loop_clip, number_in, write_clip
from tests.video.test_files import FORMS
from tests.video.watching import assert_rising, metric, watching

LONGEST_COST_S = 15
DEVICES = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]


def numbers(frames):
    return [(frame.index, number_in(frame.detections)) for frame in frames]


def test_a_file_carries_on_where_its_decoder_was_freed(video_server, grpc_client, tmp_path):
    """Open groups are the hard case: the frames after a key frame may need the group before."""
    path, frames = write_clip(tmp_path / "clip.ts", 120, **FORMS["open-groups.ts"]), []
    expired = metric(video_server, "video_streams_expired_total", "strict")
    with grpc_client.detect_video("strict", {"clip": path}, pixels=True) as run:
        frames += itertools.islice(run, 12)
        wait_until(lambda: metric(video_server, "video_streams_expired_total", "strict") > expired)
        frames += run
    assert numbers(frames) == [(number, number) for number in range(120)]
    assert (run.statistics["clip"].dropped, run.statistics["clip"].damaged) == (0, 0)


@contextmanager
def own_server(repo, layout, device):
    model = blob_detector(serving=Serving(layout=layout, device=device, max_batch=8))
    with serving(repo, {"blobs": model}) as server, Client(server.grpc_url) as client:

        def rebuild():
            (old,) = runners_of(server.pid, "blobs")
            publish(repo, "blobs", model)
            wait_until(lambda: is_gone(old))  # which shows that no stream keeps the old version loaded

        def kill_runner():
            (old,) = runners_of(server.pid, "blobs")
            old.kill()

        faults = {
            "rebuild": rebuild,
            "killed runner": kill_runner,
            "killed Triton": lambda: os.kill(server.pid, signal.SIGKILL),
        }
        yield server, client, faults


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", ["fused", "ensemble"])
def test_a_files_run_completes_through_each_fault(tmp_path, layout, device):
    path = loop_clip(write_clip(tmp_path / "short.mp4", 400, b_frames=3, group=50), tmp_path / "long.mp4", 5)
    frames = []
    with (
        own_server(tmp_path / "repo", layout, device) as (_, client, faults),
        client.detect_video("blobs", path) as run,
    ):
        for fault in faults.values():
            frames += itertools.islice(run, 430)
            fault()
        frames += run
    assert numbers(frames) == [(number, number % 400) for number in range(2000)]
    assert (frames[0].detections.model_version, frames[-1].detections.model_version) == ("1", "2")


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_each_fault_costs_a_live_stream_little(tmp_path, device):
    """The cost is the longest wait for a frame or, for a camera's own fault, the wait once it is back."""
    with (
        own_server(tmp_path / "repo", "ensemble", device) as (_, client, faults),
        cameras.relay(tmp_path) as camera_of,
        camera_of("rtsp") as camera,
        watching(client, "blobs", {"door": camera.url}, track=True) as seen,
    ):
        del faults["killed Triton"]
        costs = {}
        seen.more("door", 30)
        for name, fault in faults.items():
            start = len(seen.frames) - 1
            fault()
            seen.more("door", 50)
            costs[name] = max(later - earlier for earlier, later in itertools.pairwise(seen.arrivals[start:]))
        for state in ("is_off", "is_frozen"):
            setattr(camera, state, True)
            time.sleep(12)
            setattr(camera, state, False)
            costs[state] = seen.more("door", 5)
            seen.more("door", 30)
    print(costs)
    assert max(costs.values()) < LONGEST_COST_S, costs
    assert seen.run.statistics["door"].reconnects == 2
    assert_rising(seen.frames)
    gaps = [
        later.index for earlier, later in itertools.pairwise(seen.frames) if later.time - earlier.time > 10
    ]
    assert len(gaps) == 2
    for gap in gaps:
        before, after = (
            {
                track
                for frame in seen.frames
                if (frame.index < gap) == side
                for track in frame.detections.track_ids
            }
            for side in (True, False)
        )
        assert before - {0} and after - {0} and before & after <= {0}


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("device", DEVICES)
def test_memory_is_flat_over_100_000_frames(tmp_path, device):
    path = loop_clip(
        write_clip(tmp_path / "short.mp4", 400, b_frames=3, group=50), tmp_path / "long.mp4", 250
    )
    used = {}
    with own_server(tmp_path / "repo", "fused", device) as (server, client, _):
        triton = psutil.Process(server.pid)
        processes = [psutil.Process(), triton, *triton.children(recursive=True)]
        for frame in client.detect_video("blobs", path, track=True):
            if frame.index in (20_000, 99_000):
                used[frame.index] = [process.memory_info().rss / 2**20 for process in processes]
                used[frame.index].append(gpu_memory_mib_of({process.pid for process in processes}))
    growth = [round(late - early, 1) for early, late in zip(*used.values(), strict=True)]
    print(growth)
    assert frame.index == 99_999
    # A leak of 100 bytes a frame would show.
    assert max(growth) < 7, growth
