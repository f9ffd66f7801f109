import multiprocessing
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from boxwright.cuda.turns import Turns

MODEL = Path("repo/yolo/1")


@pytest.fixture(autouse=True)
def own_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def take_a_turn(folder=MODEL, gpu_index=0, taken=None, seconds=0):
    with Turns(folder, gpu_index).take():
        if taken:
            taken.set()
        time.sleep(seconds)


def test_a_worker_waits_for_its_own_model_and_gpu_alone():
    with ThreadPoolExecutor() as pool:
        with Turns(MODEL, 0).take():
            waiting = pool.submit(take_a_turn)
            pool.submit(take_a_turn, MODEL, 1).result(30)
            pool.submit(take_a_turn, Path("repo/other/1"), 0).result(30)
            assert not waiting.done()
        waiting.result(30)


def test_a_failed_batch_ends_its_turn_and_closing_leaves_no_file(tmp_path):
    with closing(Turns(MODEL, 0)) as turns, ThreadPoolExecutor() as pool:
        with pytest.raises(ValueError, match="batch"), turns.take():
            raise ValueError("a bad batch")
        pool.submit(take_a_turn).result(30)
    assert not list(tmp_path.iterdir())


def test_a_killed_worker_loses_its_turn():
    context = multiprocessing.get_context("spawn")
    taken = [context.Event(), context.Event()]
    first, second = (context.Process(target=take_a_turn, args=(MODEL, 0, own, 600)) for own in taken)
    try:
        first.start()
        assert taken[0].wait(60)
        second.start()
        assert not taken[1].wait(1)
        first.kill()
        assert taken[1].wait(60)
    finally:
        for worker in (first, second):
            worker.kill()
