"""A real hub process and its relays, without Triton."""

import mmap
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import cv2
import pytest

from boxwright.hub import messages, sockets
from boxwright.hub import relay as relay_module
from boxwright.hub.process import HubProcess
from boxwright.hub.relay import Relay
from boxwright.manifest import Limits, Serving
from boxwright.pictures import Picture, admit
from boxwright.pipeline import open_pipeline
from boxwright.refusal import RefusalError
from boxwright_client.contract import Thresholds
from boxwright_client.errors import BoxwrightError
from tests.support.graphs import blob_detector, blob_picture

RED, GREEN = (230, 0, 0), (0, 128, 0)


@pytest.fixture
def folder(tmp_path, device):
    serving = Serving(layout="fused", device=device, max_batch=8, instances={"fused": 2}, lanes=4)
    blob_detector(masks=True, serving=serving).save(tmp_path)
    return tmp_path


@pytest.fixture
def opened():
    with ExitStack() as stack:
        yield lambda resource: stack.enter_context(closing(resource))


def ready_hub(folder):
    hub = HubProcess(sockets.hub_name(folder, 0), folder, 0)
    hub.wait_until_ready()
    return hub


def mixed_batch(shift):
    """Every kind of content, with one file that does not decode. `shift` moves the objects."""
    scene = blob_picture(96, 128, ((8 + shift, 16, 40 + shift, 48), RED), ((80, 64, 120, 90 - shift), GREEN))
    jpeg, png, bmp = (cv2.imencode(kind, scene[..., ::-1])[1].tobytes() for kind in (".jpg", ".png", ".bmp"))
    contents = [jpeg, png, bmp[: len(bmp) // 2], scene, scene[::-1, ::2], blob_picture(30, 20), jpeg, jpeg]
    thresholds = [Thresholds()] * 7 + [Thresholds(0.7)]
    return [admit(content, Limits()) for content in contents], thresholds, [True, False] * 4


def comparable(selected):
    return [
        (found.cause, str(found))
        if isinstance(found, RefusalError)
        else (*(array.tolist() for array in found[:3]), *found[3:])
        for found in selected.found()
    ]


def test_workers_at_once_each_get_what_a_pipeline_of_their_own_gives(folder, opened):
    opened(ready_hub(folder))
    batches = [mixed_batch(shift) for shift in range(5)]
    with open_pipeline(folder) as pipeline:
        expected = [comparable(pipeline.run_batch(*batch)) for batch in batches]
    assert [len(found[1]) for found in expected[0][-3:]] == [0, 2, 1]
    relays = [opened(Relay(sockets.hub_name(folder, 0))) for _ in batches]

    def work(relay, batch):
        return [comparable(relay.run_batch(*batch)) for _ in range(10)]

    with ThreadPoolExecutor(len(batches)) as pool:
        assert list(pool.map(work, relays, batches)) == [[own] * 10 for own in expected]
    stage_seconds, _ = relays[0].take_totals()
    assert all(stage_seconds[stage] > 0 for stage in ("decode", "letterbox", "network", "select", "masks"))
    assert relays[0].take_totals() == ({}, 0)


def test_small_orders_that_share_a_batch_keep_their_own_results(folder, opened):
    opened(ready_hub(folder))
    parts = [slice(0, 1), slice(1, 3), slice(2, 5), slice(6, 7), slice(6, 8), slice(7, 8), slice(3, 8)]
    orders = [[column[part] for column in mixed_batch(shift)] for shift, part in enumerate(parts)]
    with open_pipeline(folder) as pipeline:
        expected = [comparable(pipeline.run_batch(*order)) for order in orders]

    def work(order):
        """Of a batch's orders, only the first is told the time that it took."""
        with closing(Relay(sockets.hub_name(folder, 0))) as relay:
            return [(comparable(relay.run_batch(*order)), bool(relay.take_totals()[0])) for _ in range(20)]

    with ThreadPoolExecutor(len(orders)) as pool:
        runs = list(pool.map(work, orders))
    assert [[found for found, _ in run] for run in runs] == [[own] * 20 for own in expected]
    assert {came_first for run in runs for _, came_first in run} == {True, False}


def test_a_worker_moves_to_a_newer_hub_and_knows_when_there_is_none(folder, opened):
    old, relay = opened(ready_hub(folder)), opened(Relay(sockets.hub_name(folder, 0)))
    expected = comparable(relay.run_batch(*mixed_batch(0)))
    new = opened(ready_hub(folder))
    old.close()
    assert comparable(relay.run_batch(*mixed_batch(0))) == expected
    assert not relay.is_cut_off
    new.close()
    with pytest.raises(BoxwrightError, match="not running"):
        relay.run_batch(*mixed_batch(0))
    assert relay.is_cut_off


def test_the_hub_outlasts_a_failed_batch_an_outsized_one_and_a_stray_caller(folder, opened, monkeypatch):
    hub, relay = opened(ready_hub(folder)), opened(Relay(sockets.hub_name(folder, 0)))
    pictures, thresholds, want_masks = mixed_batch(0)
    expected = comparable(relay.run_batch(pictures, thresholds, want_masks))
    for _ in range(5):  # more than there are lanes
        with pytest.raises(BoxwrightError, match="Traceback"):
            relay.run_batch(pictures, thresholds, want_masks[:1])
    sockets.connect(sockets.hub_name(folder, 0)).close()
    monkeypatch.setattr(relay_module, "_RETAINED_BYTES", messages.PINNED_BYTES)
    outsized = [admit(blob_picture(3000, 4000), Limits()), *pictures[1:]]
    for _ in range(2):
        assert comparable(relay.run_batch(outsized, thresholds, want_masks))[1:] == expected[1:]
        assert os.fstat(relay._area_file).st_blocks * 512 <= messages.PINNED_BYTES
    assert comparable(relay.run_batch(pictures, thresholds, want_masks)) == expected
    assert hub.is_running()


def test_no_picture_lies_partly_in_pinned_memory(monkeypatch):
    monkeypatch.setattr(messages, "PINNED_BYTES", 10)
    pictures = [Picture(content, 1) for content in (b"first", b"second", b"third")]
    area = mmap.mmap(-1, 100)
    parcels = messages.pack_pictures(pictures, area)
    assert [parcel[:2] for parcel in parcels] == [(0, 5), (10, 16), (16, 21)]
    assert messages.unpack_pictures(parcels, memoryview(area)) == pictures


def test_the_hub_reads_relative_paths_as_workers_do_but_imports_nothing_there(folder, opened, monkeypatch):
    (folder / "numpy.py").write_text("raise SystemExit('a file of the user was imported')")
    monkeypatch.chdir(folder)
    assert opened(ready_hub(Path())).is_running()


def test_every_two_lanes_share_a_network():
    assert [Serving(lanes=lanes).hub_networks for lanes in range(7)] == [1, 1, 1, 1, 2, 2, 3]


def test_a_hub_that_cannot_start_says_why(tmp_path, opened):
    hub = opened(HubProcess("unused", tmp_path, 0))
    with pytest.raises(BoxwrightError, match=r"cannot read .*manifest\.json"):
        hub.wait_until_ready()


def test_a_worker_does_not_take_another_users_socket_for_its_hub(monkeypatch):
    name = f"boxwright-test-{os.getpid()}"
    with sockets.listen(name):
        with sockets.connect(name) as link:
            assert isinstance(link, socket.socket)
        user = os.geteuid()
        monkeypatch.setattr(os, "geteuid", lambda: user + 1)
        assert sockets.connect(name) is None
