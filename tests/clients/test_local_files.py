import os
import threading

import pytest

from boxwright_client import InvalidInputError
from boxwright_client.local_files import read_local_file
from boxwright_client.picture_inputs import read_picture


@pytest.fixture
def folder(tmp_path):
    """One from which a file has been read, so that the next are read the quick way."""
    (first := tmp_path / "first").write_bytes(b"first")
    assert read_local_file(str(first), may_wait=True) is None
    read_picture(first, "rgb")
    if read_local_file(str(first), may_wait=True) is None:
        pytest.skip("the temporary folder is not on a local Linux disk")
    return tmp_path


def test_a_file_is_read_as_it_now_is_and_closed(folder):
    descriptors = os.listdir("/proc/self/fd")  # noqa: PTH208
    for content in (b"x" * 300_000, b"\0", b"longer"):
        (folder / "é.jpg").write_bytes(content)
        assert read_local_file(str(folder / "é.jpg"), may_wait=True) == content
    assert len(os.listdir("/proc/self/fd")) < len(descriptors) + 3  # noqa: PTH208


def test_a_file_that_is_not_in_memory_is_read_whole(folder):
    with (path := folder / "cold.jpg").open("wb") as file:
        file.write(content := os.urandom(1_000_000))
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 500_000, 0, os.POSIX_FADV_DONTNEED)
    assert read_local_file(str(path), may_wait=False) in (None, content)
    assert read_picture(path, "rgb") == content


def test_what_might_wait_is_left_to_the_usual_way(folder):
    (folder / "link").symlink_to(folder / "first")
    (folder / "large").write_bytes(bytes(3_000_000))
    os.mkfifo(folder / "pipe")
    threading.Thread(target=(folder / "pipe").write_bytes, args=(b"piped",), daemon=True).start()
    for name, content in {"link": b"first", "large": bytes(3_000_000), "pipe": b"piped"}.items():
        assert read_local_file(str(folder / name), may_wait=True) is None
        assert read_picture(folder / name, "rgb") == content


@pytest.mark.parametrize("name", ["missing", "first\0.jpg", "\ud800", ""])
def test_what_cannot_be_read_is_refused(folder, name):
    with pytest.raises(InvalidInputError, match="cannot read"):
        read_picture(f"{folder}/{name}", "rgb")
