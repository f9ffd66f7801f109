"""The cache's size. Each entry is written by a process of its own, as far as its locks can tell."""

import os
import subprocess
import sys

import pytest

from boxwright import cache
from boxwright.cache import cache_entry, digest
from boxwright_client.errors import BoxwrightError

HOLDER = """
from boxwright.cache import cache_entry, digest
with cache_entry("engines", digest("served")) as folder:
    (folder / "served").write_bytes(bytes(1000))
print(flush=True)
input()
"""


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """It holds three of these tests' entries."""
    monkeypatch.setenv("BOXWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("BOXWRIGHT_CACHE_GB", str(3500 / cache.GB))
    return tmp_path


def use(name, kind="engines", size=1000):
    with cache_entry(kind, digest(name)) as folder:
        if not (folder / name).exists():
            (folder / name).write_bytes(bytes(size))
    cache._held.pop(folder).close()
    # A minute passes.
    for marker in cache.cache_root().rglob("in-use"):
        os.utime(marker, (0, marker.stat().st_mtime - 60))


def kept(root):
    return {path.name for path in root.rglob("*") if path.is_file()} - {"in-use"}


def test_what_was_used_least_lately_goes_first_whatever_its_kind(root):
    for name, kind in [("a", "engines"), ("b", "exports"), ("c", "calibration"), ("a", "engines")]:
        use(name, kind)
    assert kept(root) == {"a", "b", "c"}
    use("d", "timing")
    assert kept(root) == {"a", "c", "d"}
    use("e", "bench", size=2000)
    assert (kept(root), cache.used_bytes()) == ({"d", "e"}, 3000)


def test_an_entry_stays_for_as_long_as_its_process_lives(root):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) as server:
        server.stdout.readline()
        for name in "abcd":
            use(name)
        assert kept(root) == {"served", "c", "d"}
        server.kill()
    for name in "efg":
        use(name)
    assert kept(root) == {"e", "f", "g"}


def test_an_entry_larger_than_the_cache_can_still_be_used(root):
    use("a")
    use("huge", size=9000)
    assert kept(root) == {"huge"}


def test_an_older_releases_entries_go_and_other_files_never_do(root):
    old = [f"calibration/{digest(1)}.json", f"timing/{digest(2)}", "exports/0123456789abcdef-800x1056/m.onnx"]
    others = ["exports/mine/notes.txt", "engines/mine.plan", f"backends/{digest(3)}/model.py", "photo.jpg"]
    for name in (*old, *others):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(bytes(4000))
    use("new")
    assert kept(root) == {"new", "notes.txt", "mine.plan", "model.py", "photo.jpg"}


@pytest.mark.parametrize("setting", ["5GB", "-1", "nan"])
def test_a_size_that_is_no_number_of_gigabytes_is_refused_and_evicts_nothing(root, monkeypatch, setting):
    use("a")
    monkeypatch.setenv("BOXWRIGHT_CACHE_GB", setting)
    with pytest.raises(BoxwrightError, match="BOXWRIGHT_CACHE_GB must be a number"):
        use("b")
    assert kept(root) == {"a"}
