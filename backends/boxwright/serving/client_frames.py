"""The pictures that clients on this machine lend from their own memory (`boxwright_client.frame_memory`).

A front copies each to its runner, as it does any picture, so no other process needs the client's memory.
"""

import fcntl
import mmap
import os
import struct
from pathlib import Path

import numpy as np

from boxwright.refusal import RefusalError
from boxwright_client.frame_memory import JPEG_MARK, MEMORY_BYTES, FrameReference, memory_name
from boxwright_client.memory_files import GET_SEALS, SEAL_SHRINK
from boxwright_client.pixel_values import Pixels

_MOST_CLIENTS = 64  # each takes a file descriptor
_Client = tuple[bytes, int, int]  # its secret, process and descriptor

# Kept, since mapping the pages again would take longer than copying them. Replaced whole, for other threads.
_memories: dict[_Client, mmap.mmap] = {}


def read_picture(data: bytes) -> bytes | Pixels:
    """A JPEG is copied, so that the client cannot change it once it has been checked."""
    return _read(data, channels=1).data.tobytes() if data.startswith(JPEG_MARK) else _read(data, channels=3)


def _read(data: bytes, channels: int) -> Pixels:
    """Nothing is copied. Every failure has the same message, which tells nothing of other processes."""
    try:
        secret, pid, descriptor, start, height, width = FrameReference.unpack(data)
        client = secret, pid, descriptor
        return np.ndarray((height, width, channels), np.uint8, _memories.get(client) or _open(client), start)
    except (OSError, struct.error, TypeError, ValueError):
        raise RefusalError("tensor", "the image refers to memory that the server cannot read") from None


def forget_closed_clients() -> None:
    global _memories
    _memories = {client: memory for client, memory in _memories.items() if _is_open(client)}


def _open(client: _Client) -> mmap.mmap:
    global _memories
    if not _is_open(client):
        raise FileNotFoundError
    file = os.open(_path(client), os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        # Reading from a file that has shrunk would end this process.
        is_sealed = fcntl.fcntl(file, GET_SEALS) & SEAL_SHRINK
        if not is_sealed or os.fstat(file).st_uid != os.geteuid():
            raise PermissionError
        memory = mmap.mmap(file, MEMORY_BYTES, prot=mmap.PROT_READ)
    finally:
        os.close(file)
    forget_closed_clients()
    _memories = dict([*_memories.items(), (client, memory)][-_MOST_CLIENTS:])
    return memory


def _is_open(client: _Client) -> bool:
    try:
        return str(_path(client).readlink()).startswith(f"/memfd:{memory_name(client[0])}")
    except OSError:
        return False


def _path(client: _Client) -> Path:
    return Path(f"/proc/{client[1]}/fd/{client[2]}")
