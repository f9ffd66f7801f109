import os
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from boxwright_client import BoxwrightError
from boxwright_tools.outputs import Appender, Draft, Ending, Recording, check_writable, write_whole


@contextmanager
def disk_of(size):
    earlier = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, earlier[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, earlier)
        signal.signal(signal.SIGXFSZ, handler)


def through_a_draft(path, content):
    draft = Draft(path)
    with Appender(draft.file) as file:
        file.write(content)
    assert draft.finish(Ending.WHOLE) is None


def as_a_log(path, content):
    with Appender(path, is_log=True) as file:
        file.write(content)


@pytest.mark.parametrize("write", [write_whole, through_a_draft])
def test_a_link_stays_and_its_file_keeps_its_owner_and_permissions(write, tmp_path):
    link, file = tmp_path / "link.json", tmp_path / "far" / ("é" * 125 + ".json")
    link.symlink_to(file)
    write(link, b"first")
    file.chmod(0o640)
    if os.geteuid() == 0:
        os.chown(file, 1234, 5678)
    before = file.stat()
    write(link, b"second")
    after = file.stat()
    assert link.is_symlink() and list(file.parent.iterdir()) == [file] and file.read_bytes() == b"second"
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)


@pytest.mark.parametrize("write", [write_whole, through_a_draft, as_a_log])
def test_what_the_shell_has_opened_is_added_to(write, tmp_path, capfd):
    with (tmp_path / "log").open("wb", buffering=0) as file:
        file.write(b"earlier\n")
        write(Path(f"/dev/fd/{file.fileno()}"), b"new\n")
        file.write(b"later\n")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier\nnew\nlater\n"]
    (tmp_path / "link").symlink_to("/dev/stdout")
    write(tmp_path / "link", b"printed\n")
    assert capfd.readouterr().out == "printed\n"


@pytest.mark.parametrize("write", [write_whole, as_a_log])
def test_a_full_disk_names_the_file_and_spares_what_it_held(write, tmp_path):
    (path := tmp_path / "a").write_bytes(b"earlier\n")
    with pytest.raises(BoxwrightError, match=f"cannot write {path}: File too large"), disk_of(50):
        write(path, b"x" * 99)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"earlier\n"]


@pytest.mark.parametrize("open_it", [check_writable, Draft, lambda path: write_whole(path, b"")])
def test_a_folder_a_circle_of_links_and_a_read_only_file_are_refused(open_it, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "circle").symlink_to("circle")
    (tmp_path / "read-only").touch(0o444)
    for name in ("folder", "circle", "read-only")[: 3 if os.geteuid() else 2]:  # root may write anything
        with pytest.raises(BoxwrightError, match=f"cannot write .*{name}: "):
            open_it(tmp_path / name)
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(
    ("kind", "names"), [(Draft, ["a.partial.mp4", "a.partial-2.mp4"]), (Recording, ["a-2.mp4", "a-3.mp4"])]
)
def test_two_runs_at_once_get_a_file_each_as_private_as_the_earlier_one(kind, names, tmp_path):
    (tmp_path / "a.mp4").touch(0o600)
    files = [kind(tmp_path / "a.mp4").file for _ in names]
    assert [(file.name, file.stat().st_mode & 0o777) for file in files] == [(name, 0o600) for name in names]


def test_a_log_goes_on_in_the_file_that_logrotate_makes(tmp_path):
    path = tmp_path / "log"
    with Appender(path, is_log=True) as log:
        log.write(b"1\n")
        path.rename(tmp_path / "log.1")
        path.touch()
        log.write(b"2\n")
    assert (path.read_text(), (tmp_path / "log.1").read_text()) == ("2\n", "1\n")
