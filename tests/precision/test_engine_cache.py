import errno
import os
import signal
import subprocess
import sys

import pytest

from boxwright.cache import cache_root, write_atomically
from boxwright.cuda.engines.plan_cache import Origin, find_or_build
from boxwright_client.errors import BoxwrightError

HERE = Origin("TensorRT 10.13", "Card A")
PRELUDE = """
import os, signal, time
from boxwright.cuda.engines.plan_cache import Origin, find_or_build
def ensure(build):
    return find_or_build("key", Origin("TensorRT 10.13", "Card A"), build).plan.read_text()
"""


def plan_of(key, origin, built):
    return find_or_build(key, origin, lambda: built).plan.read_bytes()


def test_an_entry_serves_only_its_own_graph_gpu_and_tensorrt():
    assert plan_of("key", HERE, b"first") == plan_of("key", HERE, b"again") == b"first"
    assert plan_of("other", HERE, b"graph") == b"graph"
    assert plan_of("key", Origin(HERE.tensorrt, "Card B"), b"gpu") == b"gpu"
    assert plan_of("key", Origin("TensorRT 11.0", HERE.gpu), b"version") == b"version"


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("engine.plan", b"firs"),
        ("engine.plan", None),
        ("engine.plan.json", b"\xff{"),
        ("engine.plan.json", None),
    ],
)
def test_a_damaged_entry_is_rebuilt_without_its_kernels(file, content):
    entry = find_or_build("key", HERE, lambda: b"first")
    entry.runtime_cache.write_bytes(b"kernels")
    damaged = entry.plan.with_name(file)
    damaged.unlink() if content is None else damaged.write_bytes(content)
    assert plan_of("key", HERE, b"second") == b"second"
    assert not entry.runtime_cache.exists()


def test_an_entry_that_records_another_machine_is_rebuilt():
    receipt = find_or_build("key", HERE, lambda: b"first").plan.with_name("engine.plan.json")
    receipt.write_text(receipt.read_text().replace("Card A", "Card B"))
    assert plan_of("key", HERE, b"second") == b"second"


def test_of_processes_that_start_together_one_builds():
    script = PRELUDE + "print(ensure(lambda: time.sleep(1) or str(os.getpid()).encode()))"
    processes = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) for _ in range(3)]
    (builder,) = {int(process.communicate()[0]) for process in processes}
    assert builder in [process.pid for process in processes]


def test_a_builder_killed_while_writing_leaves_no_plan_and_no_lock(cache):
    script = PRELUDE + "os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)\nensure(lambda: b'lost')"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -signal.SIGKILL
    assert not list(cache.rglob("engine.plan"))
    assert plan_of("key", HERE, b"whole") == b"whole"
    assert not list(cache.rglob("*.partial"))


def test_a_full_disk_is_a_clear_error_and_loses_nothing(cache, monkeypatch):
    write_atomically(cache / "kept", b"old")

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(BoxwrightError, match=r"No space left.*BOXWRIGHT_CACHE_DIR"):
        plan_of("key", HERE, b"plan")
    with pytest.raises(OSError, match="No space left"):
        write_atomically(cache / "kept", b"new")
    assert (cache / "kept").read_bytes() == b"old"
    assert [path.name for path in cache.rglob("*") if path.is_file() and path.stat().st_size] == ["kept"]


def test_the_cache_follows_xdg_unless_told_otherwise(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_root() == cache
    monkeypatch.delenv("BOXWRIGHT_CACHE_DIR")
    assert cache_root() == tmp_path / "xdg" / "boxwright"
