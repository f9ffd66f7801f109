"""Which jobs a runner puts in one batch, on a device that finishes only when the test says so."""

import threading
from contextlib import closing

import cv2
import numpy as np
import psutil
import pytest

from boxwright import sizing
from boxwright.cpu.network import CpuNetwork
from boxwright.cpu.workspace import CpuWorkspace
from boxwright.manifest import Limits, Recipe
from boxwright.pictures import admit
from boxwright.runner import decode_ahead, sockets
from boxwright.runner.batcher import with_pictures
from boxwright.runner.messages import Job, Lost, Result
from boxwright.runner.scheduler import Scheduler
from boxwright.runner.shared_memory import PictureReader, PictureWriter
from boxwright_client.contract import Parameters
from tests.support.graphs import blob_detector, blob_picture, with_wide_shape
from tests.support.processes import is_gone
from tests.support.waiting import wait_until

SLOTS = 8
SIDE = 16


class HeldWorkspace(CpuWorkspace):
    """Like a GPU's, it takes a batch at once and is asked whether it has finished."""

    is_held = False

    def only_queues(self, pictures):
        self.is_held = True
        return True

    def is_idle(self):
        return not self.is_held


class Runner:
    def __init__(self, folder, writer, has_shapes=False):
        prepared = (
            with_wide_shape(blob_detector, SIDE)
            if has_shapes
            else blob_detector(Recipe(height=SIDE, width=SIDE))
        )
        prepared.save(folder)
        networks = [CpuNetwork(each, folder) for each in prepared.manifest.detector.in_each_shape()]
        self.lanes = [HeldWorkspace(prepared.manifest, networks, SLOTS) for _ in range(3)]
        self.lanes[-1].takes_light_batches = False
        self.scheduler = Scheduler("blobs", self.lanes[-1], wake=lambda: None)
        for lane in self.lanes[-2::-1]:
            self.scheduler.add_lane(lane)
        self.replies = {}
        self._writer, self._reader = writer, PictureReader(writer.file)

    def submit(self, name, pictures, enlarged=1, tile_size=0, content=None, stage="fused"):
        jobs = [
            Job(f"{name}{number}".encode(), stage, Parameters(tile_size=tile_size))
            for number in range(pictures)
        ]
        self._writer.write(jobs, [admit(content or blob_picture(SIDE, enlarged * SIDE), Limits())] * pictures)
        self.scheduler.submit(with_pictures(jobs, self._reader))
        self.scheduler.results.collect(
            [job.token for job in jobs], False, lambda own: self.replies.update({name: own})
        )
        self._advance()

    def finish(self, lane):
        self.lanes[lane].is_held = False
        self._advance()

    def finish_until(self, *names):
        wait_until(lambda: [self.finish(lane) for lane in range(3)] and set(names) <= set(self.replies))

    def batches(self):
        """The size of the batch that each lane has."""
        return [sum(lane.usage.batch_sizes) for lane in self.lanes]

    def _advance(self):
        for _ in range(5):
            self.scheduler.advance()


@pytest.fixture
def runner(tmp_path):
    with closing(PictureWriter()) as writer:
        yield (runner := Runner(tmp_path, writer))
    for pool in pools_of(runner):
        if pool.processes:
            pool.processes.close()


@pytest.fixture
def with_shapes(tmp_path):
    with closing(PictureWriter()) as writer:
        yield Runner(tmp_path, writer, has_shapes=True)


def test_a_batch_has_one_shape_and_the_shape_that_has_waited_longest_goes_first(with_shapes):
    runner = with_shapes
    runner.submit("busy", 3 * SLOTS)
    for name, enlarged in (("wide", 2), ("square", 1), ("wide too", 2)):
        runner.submit(name, 1 if enlarged == 2 else 2 * SLOTS, enlarged)
    runner.finish(0)
    assert (runner.batches()[0], runner.lanes[0].shape) == (2, 1)
    runner.submit("late", 1, enlarged=2)
    for _ in range(2):
        runner.finish(0)
        assert (runner.batches()[0], runner.lanes[0].shape) == (SLOTS, 0)
    runner.finish(0)
    assert (runner.batches()[0], runner.lanes[0].shape) == (1, 1)


def test_a_rare_shape_takes_a_spare_lane_and_can_be_cancelled(with_shapes):
    runner = with_shapes
    for name in "abc":
        runner.submit(name, 1)
    for name in ("wide", "cancelled"):
        runner.submit(name, 1, enlarged=2)
    assert (runner.batches(), runner.lanes[2].shape) == ([1, 1, 1], 1)
    runner.scheduler.cancel({b"cancelled0"})
    runner.finish_until("a", "b", "c", "wide")
    assert runner.replies["cancelled"] == [Lost("cancelled")]


def test_a_step_that_gives_real_tensors_keeps_to_the_first_shape(with_shapes):
    for stage in ("fused", "preprocess"):
        with_shapes.submit(stage, 1, enlarged=2, stage=stage)
        with_shapes.finish_until(stage)
    (whole,), (step,) = with_shapes.replies.values()
    assert (whole.placement.top, step.placement.top) == (0, SIDE // 4)
    assert len(step.tensors["pixels"]) == SIDE * SIDE * 3


def test_lanes_are_refitted_in_turn_between_batches_while_the_others_serve(runner):
    refitted, may_end = [], threading.Event()
    for number, lane in enumerate(runner.lanes):
        lane.refit = lambda number=number: refitted.append(number) or may_end.wait()
    runner.submit("a", 1)
    (refitting := threading.Thread(target=runner.scheduler.refit_lanes, daemon=True)).start()
    runner.submit("b", 1)
    assert not refitted
    wait_until(lambda: runner.finish(0) or refitted)
    runner.submit("c", 1)
    runner.finish_until("a", "b", "c")
    assert refitted == [0]
    may_end.set()
    wait_until(lambda: runner.finish(0) or not refitting.is_alive())
    assert refitted == [0, 1, 2]


def test_light_jobs_behind_two_batches_wait_and_run_as_one(runner):
    for name in "abcde":
        runner.submit(name, 1)
    assert runner.batches() == [1, 1, 0]
    runner.finish(1)
    assert (runner.batches(), list(runner.replies)) == ([1, 3, 0], ["b"])
    runner.finish(1)
    assert list(runner.replies) == ["b", "c", "d", "e"]


@pytest.mark.parametrize(("pictures", "enlarged"), [(3, 1), (1, 3)])
def test_waiting_jobs_take_a_free_lane_once_they_are_worth_it(runner, pictures, enlarged):
    for name in "ab":
        runner.submit(name, 1)
    runner.submit("c", pictures, enlarged)
    assert runner.batches() == [1, 1, 0]
    runner.submit("d", 1)
    assert runner.batches() == [1, 1, pictures + 1]


def test_a_large_request_is_split_and_answered_when_all_of_it_is_done(runner):
    runner.submit("a", 3 * SLOTS + 2)
    assert runner.batches() == [SLOTS] * 3
    for lane in (2, 1, 0):
        runner.finish(lane)
    assert (runner.batches(), runner.replies) == ([0, 2, 0], {})
    runner.finish(1)
    assert [type(outcome) for outcome in runner.replies["a"]] == [Result] * (3 * SLOTS + 2)
    assert not runner.scheduler.advance()


def test_it_stays_awake_for_a_lone_client_but_not_after_a_crowd(monkeypatch, request):
    monkeypatch.setattr(sizing, "cores", lambda: 16)
    monkeypatch.setattr(sockets, "_LONGEST_BUSY_WAIT_S", 3600)
    runner = request.getfixturevalue("runner")
    for number in range(10):
        runner.submit(f"lone{number}", 1)
        runner.finish(0)
    assert runner.scheduler.advance()
    for name in "ab":
        runner.submit(name, 1)
    for lane in (0, 1):
        runner.finish(lane)
    assert not runner.scheduler.advance()


def test_a_batch_that_fails_as_it_is_queued_frees_its_lane(runner, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(runner.lanes[0], "infer", None)
        runner.submit("a", 2)
    runner.submit("b", 1)
    runner.finish(0)
    assert runner.replies["a"] == [Lost("failed")] * 2
    assert isinstance(runner.replies["b"][0], Result)


def test_tiled_jobs_leave_lanes_for_the_others(runner, monkeypatch):
    may_go_on, resample = threading.Event(), runner.lanes[2].resample
    monkeypatch.setattr(runner.lanes[2], "resample", lambda regions: may_go_on.wait() and resample(regions))
    runner.submit("tiled", 3, enlarged=5, tile_size=32)
    runner.submit("small", 1)
    runner.finish(0)
    assert (list(runner.replies), runner.batches()[:2]) == (["small"], [0, 0])
    may_go_on.set()
    wait_until(lambda: not runner.scheduler.advance() and "tiled" in runner.replies)
    assert [type(outcome) for outcome in runner.replies["tiled"]] == [Result] * 3


def test_a_decoders_failures_are_all_counted_and_logged_once(runner, capfd):
    for name in "ab":
        runner.lanes[0].usage.count("decoder_failures", 1)  # as the GPU's decoder does
        runner.submit(name, 1)
        runner.finish(0)
        assert runner.scheduler.take_usage().counts["decoder_failures"] == 1
    assert capfd.readouterr().err.count("JPEG engines failed") == 1


def png(height, width):
    return cv2.imencode(".png", blob_picture(height, width))[1].tobytes()


def pools_of(runner):
    return runner.scheduler._decoders._pools


def decoders_of(pool):
    wait_until(lambda: len(psutil.Process(pool.processes.parent.pid).children()) == pool._size)
    return psutil.Process(pool.processes.parent.pid).children()


def test_large_files_hold_up_no_other_picture(runner):
    runner.submit("first", 1, content=png(2000, 2100))
    runner.finish_until("first")
    decoders = decoders_of(pools_of(runner)[1])
    for decoder in decoders:
        decoder.suspend()
    runner.submit("large", 5, content=png(2000, 2100))
    runner.submit("small file", 2, content=png(SIDE, SIDE))
    runner.submit("frame", 1)
    runner.finish_until("small file", "frame")
    assert "large" not in runner.replies
    for decoder in decoders:
        decoder.resume()
    runner.finish_until("large")
    assert [outcome.placement[:2] for outcome in runner.replies["large"]] == [(2000, 2100)] * 5


def test_large_files_take_fewer_cores_while_other_pictures_are_served(monkeypatch, request):
    monkeypatch.setattr(decode_ahead, "cores", lambda: 2)
    monkeypatch.setattr(decode_ahead, "LARGE_PIXELS", SIDE)
    monkeypatch.setattr(decode_ahead, "_YIELDS_FOR_S", 3600)
    runner = request.getfixturevalue("runner")
    _, large = pools_of(runner)
    monkeypatch.setattr(
        large, "_start", lambda queued, room: large.started.update({queued.job.token: queued})
    )
    runner.submit("files", 6, content=png(SIDE, SIDE))
    assert len(large.started) == 2
    runner.submit("frame", 1)
    runner.finish_until("frame")
    large.started.clear()  # as when both have been decoded
    runner.scheduler.advance()
    assert (len(large.started), len(large.waiting)) == (1, 3)


def test_decoding_runs_ahead_only_by_its_budget_and_each_file_keeps_its_pixels(runner):
    small, _ = pools_of(runner)
    small._budget_bytes = 5 * 3 * SIDE * SIDE
    for left in range(12):
        pixels = blob_picture(SIDE, SIDE, ((left, 2, left + 4, 9), (255, 0, 0)))
        runner.submit(f"{left}:", 1, content=cv2.imencode(".png", pixels[..., ::-1])[1].tobytes())
    wait_until(lambda: runner.scheduler.advance() and not small.started)
    assert (len(small.held), len(small.waiting)) == (5, 7)
    runner.finish_until(*(f"{left}:" for left in range(12)))
    assert [np.frombuffer(runner.replies[f"{left}:"][0].kept, np.float32)[0] for left in range(12)] == [
        *range(12)
    ]


def test_a_cancelled_file_that_has_not_started_is_never_decoded(runner):
    runner.submit("files", 500, content=png(SIDE, SIDE))
    small, _ = pools_of(runner)
    waiting = len(small.waiting)
    runner.scheduler.cancel({f"files{number}".encode() for number in range(500)})
    runner.finish_until("files")
    assert runner.replies["files"].count(Lost("cancelled")) >= waiting > 0
    assert not runner.scheduler.is_decoding_files


def test_decoders_that_die_fail_their_files_and_are_replaced(runner):
    runner.submit("first", 1, content=png(SIDE, SIDE))
    runner.finish_until("first")
    decoders = decoders_of(pools_of(runner)[0])
    for decoder in decoders:
        decoder.suspend()
    runner.submit("lost", 1, content=png(SIDE, SIDE))
    decoders[0].kill()
    runner.finish_until("lost")
    assert runner.replies["lost"] == [Lost("failed")] and all(map(is_gone, decoders))
    runner.submit("next", 1, content=png(SIDE, SIDE))
    runner.finish_until("next")
    assert isinstance(runner.replies["next"][0], Result)
    decoders = decoders_of(pools_of(runner)[0])
    pools_of(runner)[0].processes._link.close()  # as when the runner is killed
    wait_until(lambda: all(map(is_gone, decoders)))


def test_a_file_that_does_not_decode_is_refused_alone_and_a_whole_one_has_its_pixels(runner):
    noise = np.random.default_rng(0).integers(0, 256, (SIDE, SIDE, 3), np.uint8)
    bmp, png = (cv2.imencode(suffix, noise[..., ::-1])[1].tobytes() for suffix in (".bmp", ".png"))
    files = {"cut": bmp[:-200], "damaged": png[:99] + bytes(9) + png[108:], "bmp": bmp, "png": png}
    for name, file in files.items():
        runner.submit(name, 1, content=file, stage="preprocess")
    runner.finish_until(*files)
    assert [runner.replies[name][0].cause for name in ("cut", "damaged")] == ["corrupt"] * 2
    assert [runner.replies[name][0].tensors["pixels"] for name in ("bmp", "png")] == [noise.tobytes()] * 2
