"""Ctrl-C can land on any function call, including those inside gRPC."""

import sys
import threading
from itertools import count

from boxwright_client import Client
from tests.support.graphs import blob_picture

SCENE = blob_picture(128, 128, ((16, 8, 48, 40), (255, 0, 0)))


def interrupted_in_grpc(client, step):
    """Detect, with Ctrl-C at gRPC's function call number `step`. False if there are not that many."""
    steps = count()

    def trace(frame, event, argument):
        in_grpc = frame.f_globals["__name__"].startswith("grpc") and frame.f_code.co_name != "__del__"
        if in_grpc and next(steps) == step:
            raise KeyboardInterrupt

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        client.detect("blobs", SCENE)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
    return False


def test_an_interrupted_client_still_answers_and_closes(server):
    answers, finished = [], threading.Event()

    def interrupt_every_step():
        for step in count():
            with Client(server.grpc_url) as client:
                if not interrupted_in_grpc(client, step):
                    break
                answers.append(client.detect("blobs", SCENE).boxes.tolist())
        finished.set()

    # A daemon, so that a hang fails this test rather than stopping the suite.
    threading.Thread(target=interrupt_every_step, daemon=True).start()
    assert finished.wait(60), f"stuck after {len(answers)} interrupts"
    assert len(answers) > 5
    assert answers == [[[16, 8, 48, 40]]] * len(answers)
