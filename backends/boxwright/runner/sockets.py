"""How fronts find their runner. The sockets are Linux's abstract kind, which leave no file behind."""

import os
import socket
import struct
from contextlib import suppress
from pathlib import Path

from boxwright.cache import digest

_CREDENTIALS = struct.Struct("iII")  # process, user, group


def address_of(server_pid: int, model: str, manifest: bytes, device: int) -> str:
    """`model` names one version of one model. The result is the same for all of its fronts."""
    server = server_pid, Path("/proc/self/ns/pid").stat().st_ino  # containers may share a network
    return f"\0boxwright-runner-{digest(server, model, manifest, device)}"


def listen(address: str) -> socket.socket | None:
    """None if another has the address. So of several fronts that miss their runner, one starts it."""
    try:
        return socket.create_server(address, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
    except OSError:
        return None


def connect(address: str) -> socket.socket | None:
    link = socket.socket(socket.AF_UNIX)
    if link.connect_ex(address) == 0 and is_our_user(link):
        return link
    link.close()
    return None


def is_our_user(link: socket.socket) -> bool:
    """An abstract socket has no permissions, so each end checks the other."""
    _, user, _ = _CREDENTIALS.unpack(
        link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    )
    return bool(user == os.geteuid())


def shut_down(file: int) -> None:
    """Both ends then find it closed, though its descriptor stays open."""
    with suppress(OSError), socket.socket(fileno=os.dup(file)) as link:
        link.shutdown(socket.SHUT_RDWR)
