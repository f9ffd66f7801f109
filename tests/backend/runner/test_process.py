"""A real runner process and its fronts' connections, without Triton."""

import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import cv2
import numpy as np
import pytest

from boxwright import sizing
from boxwright.manifest import Limits, Serving
from boxwright.pictures import admit
from boxwright.pipeline.detection import open_pipeline
from boxwright.refusal import RefusalError
from boxwright.runner import shared_memory, sockets, watchdog
from boxwright.runner.connection import RunnerConnection
from boxwright.runner.messages import Job, Lost, Refused, Result
from boxwright.runner.watchdog import Watchdog
from boxwright.serving.runners import new_token
from boxwright.usage import Usage
from boxwright_client.contract import Parameters
from boxwright_client.errors import BoxwrightError, ServerUnavailableError
from tests.support.graphs import blob_detector, blob_picture, known_detector
from tests.support.processes import is_gone, runners_of
from tests.support.waiting import wait_until

RED, GREEN = (230, 0, 0), (0, 128, 0)


class Fronts:
    """What the fronts of one model do to reach their runner."""

    def __init__(self, stack, folder):
        self.folder = folder
        self._stack, self._address = stack, sockets.address_of(os.getpid(), str(folder.resolve()), b"", 0)

    def watchdog(self, max_batch_seconds=120):
        watcher = Watchdog(self._address, "blobs", [self.folder], 0, os.getpid(), max_batch_seconds)
        return self._stack.enter_context(closing(watcher))

    def start(self, **options):
        watcher = self.watchdog(**options)
        watcher.wait_until_loaded()
        return watcher

    def connection(self, sends_pictures=True, polls=False):
        return self._stack.enter_context(closing(RunnerConnection(self._address, sends_pictures, polls)))


@pytest.fixture
def fronts(tmp_path):
    with ExitStack() as stack:
        yield Fronts(stack, tmp_path)
    wait_until(lambda: not runners_of(os.getpid(), "blobs"))


def save_blobs(folder, device="cpu", **limits):
    serving = Serving(device=device, max_batch=8, lanes=3, lane_batch=4, limits=Limits(**limits))
    blob_detector(masks=True, serving=serving).save(folder)


def mixed_batch(shift):
    """Every kind of content, with one file that does not decode. `shift` moves the objects."""
    scene = blob_picture(96, 128, ((8 + shift, 16, 40 + shift, 48), RED), ((80, 64, 120, 90 - shift), GREEN))
    jpeg, png, bmp = (cv2.imencode(kind, scene[..., ::-1])[1].tobytes() for kind in (".jpg", ".png", ".bmp"))
    contents = [jpeg, png, bmp[: len(bmp) // 2], scene, scene[::-1, ::2], blob_picture(30, 20), jpeg, jpeg]
    thresholds = [Parameters()] * 7 + [Parameters(0.7)]
    return [admit(content, Limits()) for content in contents], thresholds, [True, False] * 4


def submit(connection, pictures, thresholds, want_masks, wait=True):
    jobs = [Job(new_token(0), "fused", *settings) for settings in zip(thresholds, want_masks, strict=True)]
    tokens = [job.token for job in jobs]
    outcomes = connection.call(jobs, pictures, tokens if wait else ())
    return outcomes if wait else tokens


def expected_of(pipeline, pictures, thresholds, want_masks):
    """Picture by picture, so that no batch can have mixed them up."""
    outcomes = []
    for single in zip(pictures, thresholds, want_masks, strict=True):
        (own,) = pipeline.start_batch(*([value] for value in single))()
        is_refused = isinstance(own, RefusalError)
        outcomes.append(
            Refused(own.cause, str(own))
            if is_refused
            else Result(own.placement, own.kept.tobytes(), own.masks)
        )
    return outcomes


def test_a_front_that_polls_gets_its_results_and_notices_a_dead_runner(fronts, monkeypatch):
    monkeypatch.setattr(sizing, "cores", lambda: 16)
    monkeypatch.setattr(sockets, "_LONGEST_BUSY_WAIT_S", 3600)
    save_blobs(fronts.folder)
    fronts.start()
    connection, call = fronts.connection(polls=True), [column[:1] for column in mixed_batch(0)]
    with open_pipeline(fronts.folder) as pipeline:
        assert [submit(connection, *call) for _ in range(12)] == [expected_of(pipeline, *call)] * 12
    (runner,) = runners_of(os.getpid(), "blobs")
    runner.suspend()
    threading.Timer(0.1, runner.kill).start()
    with pytest.raises(ServerUnavailableError):
        submit(connection, *call)


def test_fronts_at_once_each_get_what_a_pipeline_of_their_own_gives(fronts, device):
    save_blobs(fronts.folder, device)
    watcher = fronts.start()
    parts = [slice(0, 8), slice(0, 1), slice(1, 3), slice(2, 5), slice(6, 7), slice(6, 8), slice(3, 8)]
    calls = [[column[part] for column in mixed_batch(shift)] for shift, part in enumerate(parts)]
    # JPEGs with no masks are the batches that a GPU's runner queues itself.
    calls += [
        [pictures[6:], thresholds[6:], [False] * 2] for pictures, thresholds, _ in map(mixed_batch, range(3))
    ]
    with open_pipeline(fronts.folder) as pipeline:
        expected = [expected_of(pipeline, *call) for call in calls]
    assert [len(result.kept) // 28 for result in expected[0][-3:]] == [0, 2, 1]

    def work(connection, call):
        return [submit(connection, *call) for _ in range(20)]

    with ThreadPoolExecutor(len(calls)) as pool:
        found = list(pool.map(work, [fronts.connection() for _ in calls], calls))
    assert found == [[own] * 20 for own in expected]
    # The file that cannot be decoded never joins a batch.
    usage, images = Usage(), 20 * sum(isinstance(each, Result) for own in expected for each in own)
    wait_until(lambda: sum(watcher.check().move_to(usage).batch_sizes) == images)
    assert max(usage.batch_sizes) == 4
    assert all(
        usage.stage_seconds[stage] > 0 for stage in ("decode", "letterbox", "network", "select", "masks")
    )


def test_one_front_collects_what_another_submitted_even_after_that_has_gone(fronts):
    save_blobs(fronts.folder)
    fronts.start()
    first, second = fronts.connection(), fronts.connection()
    expected = submit(first, *mixed_batch(0))
    tokens = submit(first, *mixed_batch(0), wait=False)
    first.close()
    boxes = second.call([], collect=tokens, keep=True)
    assert (boxes[0].kept, boxes[0].masks) == (expected[0].kept, None)
    assert second.call([], collect=tokens) == expected
    assert second.call([], collect=tokens) == [Lost("unknown")] * len(tokens)


def test_a_token_that_overtakes_its_job_is_not_taken_for_unknown(fronts):
    save_blobs(fronts.folder)
    fronts.start()
    first, (runner,) = fronts.connection(), runners_of(os.getpid(), "blobs")
    second = fronts.connection(sends_pictures=False)
    expected = submit(first, *mixed_batch(0))
    second.connect()
    runner.suspend()
    tokens = [submit(first, *mixed_batch(0), wait=False) for _ in range(5)][-1]
    with ThreadPoolExecutor(1) as pool:
        collecting = pool.submit(second.call, [], collect=tokens)
        time.sleep(0.2)
        runner.resume()
        assert collecting.result(30) == expected


def test_a_result_that_nobody_collects_goes_at_the_end_of_its_lease(fronts):
    save_blobs(fronts.folder, lease_seconds=1)
    fronts.start()
    connection, started = fronts.connection(), time.monotonic()
    tokens = submit(connection, *mixed_batch(0), wait=False)
    wait_until(lambda: connection.call([], collect=tokens, keep=True) == [Lost("unknown")] * len(tokens), 30)
    assert time.monotonic() - started > 1


def test_a_runner_outlasts_a_failed_batch_an_outsized_one_and_a_stray_caller(fronts, device):
    save_blobs(fronts.folder, device)
    fronts.start()
    connection, (runner,) = fronts.connection(), runners_of(os.getpid(), "blobs")
    pictures, thresholds, want_masks = mixed_batch(0)
    expected = submit(connection, pictures, thresholds, want_masks)
    for _ in range(5):  # more than there are lanes
        job = Job(new_token(0), "engine", Parameters(), size=(1, 1))  # it lacks its tensors
        assert connection.call([job], collect=[job.token]) == [Lost("failed")]
    sockets.connect(fronts._address).close()
    outsized = [admit(blob_picture(3000, 4000), Limits()), *pictures[1:]]
    for _ in range(2):
        assert submit(connection, outsized, thresholds, want_masks)[1:] == expected[1:]
        connection.release_spare_memory()
        assert os.fstat(connection._memory.file).st_blocks * 512 <= shared_memory.PINNED_BYTES
    assert submit(connection, pictures, thresholds, want_masks) == expected
    assert not is_gone(runner)


def test_a_front_that_does_not_wait_for_results_sees_how_many_are_unfinished(fronts):
    save_blobs(fronts.folder)
    fronts.start()
    connection, (runner,) = fronts.connection(), runners_of(os.getpid(), "blobs")
    connection.connect()
    runner.suspend()
    tokens = submit(connection, *mixed_batch(0), wait=False)
    time.sleep(0.1)
    pictures, oldest_s = connection.unfinished()
    runner.resume()
    assert pictures == 8 and oldest_s >= 0.1
    connection.call([], collect=tokens)
    assert connection.unfinished() == (0, 0)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
def test_a_lost_runner_is_replaced_by_one_of_its_fronts(fronts, number):
    save_blobs(fronts.folder)
    watchers, connection = [fronts.start(), fronts.start()], fronts.connection()
    expected, (old,) = submit(connection, *mixed_batch(0)), runners_of(os.getpid(), "blobs")
    old.send_signal(number)

    def is_replaced():
        for watcher in watchers:
            watcher.check()
        try:
            return is_gone(old) and submit(connection, *mixed_batch(0)) == expected
        except ServerUnavailableError:
            return False

    wait_until(is_replaced)
    assert len(runners_of(os.getpid(), "blobs")) == 1


def test_a_runner_that_keeps_dying_is_started_less_and_less_often(fronts, monkeypatch, capfd):
    for name, value in {"_IMMEDIATE_RESTARTS": 1, "_PAUSE_GROWTH": 600, "_LONGEST_PAUSE_S": 600}.items():
        monkeypatch.setattr(watchdog, name, value)
    save_blobs(fronts.folder)
    watcher, killed = fronts.start(), set()

    def kill_each():
        watcher.check()
        for runner in set(runners_of(os.getpid(), "blobs")) - killed:
            runner.kill()
            killed.add(runner)
        return len(killed) >= 3

    wait_until(kill_each)
    for _ in range(20):
        kill_each()
        time.sleep(0.05)
    assert len(killed) == 3
    pauses = [
        line.rpartition(" in ")[2] for line in capfd.readouterr().err.splitlines() if "status -9" in line
    ]
    assert pauses == ["0 s", "1 s", "600 s"]
    with pytest.raises(ServerUnavailableError, match="starting again"):
        submit(fronts.connection(), *mixed_batch(0))


def test_a_runner_stuck_in_a_batch_is_ended(fronts):
    save_blobs(fronts.folder)
    watcher, connection = fronts.start(max_batch_seconds=0.001), fronts.connection()
    (runner,) = runners_of(os.getpid(), "blobs")
    # A JPEG, since other files are decoded before their batch, which may then end between two checks.
    slow = admit(cv2.imencode(".jpg", blob_picture(6000, 8000))[1].tobytes(), Limits())
    submit(connection, [slow] * 8, [Parameters()] * 8, [False] * 8, wait=False)
    wait_until(lambda: watcher.check() and is_gone(runner))


def test_nan_rows_are_counted_and_logged_once(fronts, device, capfd):
    rows = [[0, 0, 9, 9, 0.9, 0], [0, 0, 9, 9, np.nan, 1], [np.inf, 0, 9, 9, 0.1, 2]]
    known_detector(rows, serving=Serving(device=device, max_batch=1)).save(fronts.folder)
    watcher, connection, usage = fronts.start(), fronts.connection(), Usage()
    for sent in (1, 2):
        (result,) = submit(connection, [admit(blob_picture(8, 8), Limits())], [Parameters()], [False])
        assert len(result.kept) == 28
        wait_until(lambda sent=sent: watcher.check().move_to(usage).counts.get("non_finite_images") == sent)
    assert capfd.readouterr().err.count("NaN") == 1


def test_a_runner_reads_relative_paths_as_fronts_do_but_imports_nothing_there(fronts, monkeypatch):
    save_blobs(fronts.folder)
    (fronts.folder / "numpy.py").write_text("raise SystemExit('a file of the user was imported')")
    monkeypatch.chdir(fronts.folder)
    fronts.folder = Path()
    fronts.start()
    assert isinstance(submit(fronts.connection(), *mixed_batch(0))[0], Result)


def test_a_runner_that_cannot_start_says_why(fronts):
    (fronts.folder / "manifest.json").write_text("{")
    with pytest.raises(BoxwrightError, match=r"cannot read .*manifest\.json"):
        fronts.start()


def test_a_front_does_not_take_another_users_socket_for_its_runner(monkeypatch):
    address = f"\0boxwright-test-{os.getpid()}"
    with sockets.listen(address):
        with sockets.connect(address) as link:
            assert isinstance(link, socket.socket)
        user = os.geteuid()
        monkeypatch.setattr(os, "geteuid", lambda: user + 1)
        assert sockets.connect(address) is None
