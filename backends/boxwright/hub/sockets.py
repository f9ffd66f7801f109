"""How workers find their hub. The sockets are Linux's abstract kind, which leave no file behind."""

import os
import socket
import struct
from contextlib import suppress
from pathlib import Path

from boxwright.cache import digest
from boxwright.manifest import MANIFEST_FILE
from boxwright_client.errors import BoxwrightError

# When Triton loads a version again, the new hub starts before the old one ends. Both answer alike.
_MOST_HUBS = 8
_CREDENTIALS = struct.Struct("iII")  # process, user, group


def hub_name(folder: Path, gpu_index: int) -> str:
    """The same for all workers of one server, which are its children."""
    server = os.getppid(), Path("/proc/self/ns/pid").stat().st_ino  # containers may share a network
    manifest = (folder / MANIFEST_FILE).read_bytes()
    return f"boxwright-hub-{digest(server, os.fsencode(folder), manifest, gpu_index)}"


def listen(name: str) -> socket.socket:
    for address in _addresses(name):
        with suppress(OSError):
            return socket.create_server(address, family=socket.AF_UNIX)
    raise BoxwrightError(f"cannot listen on any socket named {name}")


def connect(name: str) -> socket.socket | None:
    for address in _addresses(name):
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


def _addresses(name: str) -> list[str]:
    return [f"\0{name}-{number}" for number in range(_MOST_HUBS)]
