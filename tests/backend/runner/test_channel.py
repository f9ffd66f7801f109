import random
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from boxwright.runner.sockets import Channel


def test_messages_arrive_whole_and_in_order_and_then_the_end():
    sender, receiver = map(Channel, socket.socketpair())
    sent = [random.Random(size).randbytes(size) for size in (5, 0, 9_000_000, 1)]
    assert not receiver.poll()
    with ThreadPoolExecutor(1) as thread:
        received = thread.submit(lambda: [receiver.receive() for _ in sent])
        for message in sent:
            sender.send(message)
        assert received.result() == sent
    del sender
    assert receiver.poll()
    with pytest.raises(EOFError):
        receiver.receive()


@pytest.mark.parametrize(("sender_goes", "error"), [(True, EOFError), (False, OSError)])
def test_half_a_message_is_never_given(sender_goes, error):
    sender, link = socket.socketpair()
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 10_000))
    with sender:
        sender.sendall(struct.pack("Q", 10) + b"half")
        if sender_goes:
            sender.close()
        with pytest.raises(error):
            Channel(link).receive()
