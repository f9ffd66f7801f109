"""Ctrl-C can land on any function call, including those inside gRPC."""

import gc
import sys
import threading
from itertools import count
from queue import SimpleQueue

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
    gc.disable()  # an old channel's destructor calls gRPC's functions too, and swallows what they raise
    sys.settrace(trace)
    try:
        client.detect("blobs", SCENE)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
        gc.enable()
    return False


def test_an_interrupted_client_still_answers_and_closes(server):
    outcomes = SimpleQueue()

    def interrupt_every_step():
        for step in count():
            with Client(server.grpc_url) as client:
                if not interrupted_in_grpc(client, step):
                    break
                outcomes.put(client.detect("blobs", SCENE).boxes.tolist())
        outcomes.put(None)

    # A daemon, so that a hang fails this test rather than stopping the suite.
    threading.Thread(target=interrupt_every_step, daemon=True).start()
    answers = list(iter(lambda: outcomes.get(timeout=60), None))
    assert len(answers) > 5
    assert answers == [[[16, 8, 48, 40]]] * len(answers)
