"""The client while its server loses a worker, starts again or stops."""

import asyncio
import shutil
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import pytest

from boxwright.manifest import Serving
from boxwright_client import AsyncClient, Client, ModelNotFoundError, ServerUnavailableError
from tests.clients.scenes import free_port, numbered_box, numbered_file, numbered_frame
from tests.support.graphs import blob_detector
from tests.support.server import serving, statistics
from tests.support.waiting import wait_until
from tests.web.gateways import running_gateway

FUSED = blob_detector(serving=Serving(layout="fused"))
PATIENT_S = 200


def urls(server):
    return [server.grpc_url, f"http://{server.http_url}"]


def detect_until(done, url, model, answers):
    with Client(url, timeout_s=PATIENT_S, shared_memory=model == "fused") as client:
        while not done.wait(0.01):
            assert client.detect(model, numbered_frame(3)).boxes.tolist() == [numbered_box(3)]
            answers.append(time.monotonic())


def stream_until(done, url, model, answers):
    def files():
        while not done.is_set():
            yield numbered_file(3)

    async def stream():
        async with AsyncClient(url, timeout_s=PATIENT_S) as client:
            async for found in client.detect_many(model, files(), max_in_flight=2):
                assert found.boxes.tolist() == [numbered_box(3)]
                answers.append(time.monotonic())

    asyncio.run(stream())


def post_until(done, url, model, answers):
    """Neither a gateway nor a client that has never met the model may take a restart for a wrong name."""
    with running_gateway(url, PATIENT_S) as gateway:
        while not done.wait(0.05):
            reply = gateway.post(f"detect/{model}", numbered_file(3))
            assert (reply.status, reply.headers.get("Retry-After")) in [(200, None), (503, "1")], reply.data
            with Client(url, retries=0) as newcomer, suppress(ServerUnavailableError):
                newcomer.describe(model)
            if reply.status == 200:
                answers.append(time.monotonic())


def test_clients_under_load_outlast_a_dead_worker_and_a_dead_triton(tmp_path):
    done, models = threading.Event(), {"fused": FUSED, "ensemble": blob_detector()}
    with serving(tmp_path, models, allow_shared_memory=True) as server, ThreadPoolExecutor(12) as threads:
        answers = {
            (load, url, model): []
            for load in (detect_until, stream_until, post_until)
            for url in urls(server)
            for model in models
        }
        loads = [
            threads.submit(load, done, url, model, times) for (load, url, model), times in answers.items()
        ]

        def wait_for(condition):
            wait_until(lambda: condition() or any(map(Future.done, loads)), PATIENT_S)
            for ended in filter(Future.done, loads):
                ended.result()

        def wait_for_all_to_be_answered():
            since = time.monotonic()
            wait_for(lambda: all(times and times[-1] > since for times in answers.values()))

        try:
            wait_for_all_to_be_answered()
            for victims in (psutil.Process.children, lambda triton: [triton]):
                old = server.pid
                for victim in victims(psutil.Process(old)):
                    victim.kill()
                wait_for(lambda old=old: server.pid != old)
                wait_for_all_to_be_answered()
        finally:
            done.set()
        for load in loads:
            load.result()

        for model in models:
            shutil.rmtree(tmp_path / model)
        with running_gateway(server.grpc_url) as gateway:  # a server that stays empty is not restarting
            wait_until(lambda: gateway.post("detect/fused", numbered_file(3)).status == 404, PATIENT_S)


def test_a_first_call_that_is_under_way_when_the_server_stops_gets_its_answer(tmp_path):
    # The delay keeps the requests at their later steps while the server withdraws the model.
    slow = blob_detector(serving=Serving(max_batch=8, queue_delay_us=1_000_000))
    with serving(tmp_path, {"slow": slow}) as server, ThreadPoolExecutor() as threads, ExitStack() as stack:
        clients = [stack.enter_context(Client(url, retries=0)) for url in urls(server)]
        calls = [threads.submit(client.detect, "slow", numbered_file(3)) for client in clients]
        statistics(server, "slow_v1_preprocess", at_least=len(calls))
        server.stop()
        assert [call.result().labels for call in calls] == [["red"], ["red"]]


def test_only_a_model_that_has_answered_is_waited_for_and_only_until_the_timeout(tmp_path):
    def seconds_to_fail(client, model, error):
        start = time.monotonic()
        with pytest.raises(error):
            client.detect(model, numbered_file(3))
        return time.monotonic() - start

    with ThreadPoolExecutor(8) as threads, ExitStack() as stack:

        def connect(url, **options):
            return stack.enter_context(Client(url, **options))

        with serving(tmp_path, {"blobs": FUSED}, drain=False) as server:
            waiting = [connect(url, timeout_s=13) for url in urls(server)]
            hasty = [connect(url, timeout_s=PATIENT_S, retries=2) for url in urls(server)]
            mistaken = connect(server.grpc_url, timeout_s=PATIENT_S)
            for client in (*waiting, *hasty, mistaken):
                client.detect("blobs", numbered_file(3))
            assert seconds_to_fail(mistaken, "blob", ModelNotFoundError) < PATIENT_S / 4
        nowhere = connect(f"127.0.0.1:{free_port()}", timeout_s=PATIENT_S)
        clients = (*waiting, *hasty, nowhere)
        seconds = list(threads.map(lambda c: seconds_to_fail(c, "blobs", ServerUnavailableError), clients))
    assert min(seconds[:2]) > 10
    assert max(seconds) < PATIENT_S / 4
