"""The temporary folder of one `serve`, which no other user can enter."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

SHARED_MEMORY = Path("/dev/shm")
_PREFIX = "boxwright-serve-"
_BACKENDS = "backends"
# Newer Tritons refuse a client that tries to register a file whose name starts so.
_RESERVED_SHM_PREFIX = "triton_python_backend_shm_region_"


@dataclass(frozen=True)
class RunFolder:
    path: Path
    descriptor: int  # for the processes that use its sockets to inherit

    @property
    def backends(self) -> Path:
        return self.path / _BACKENDS

    @property
    def earlier_steps(self) -> Path:
        """A second model repository, for the steps of versions that serve in place of the current ones."""
        return self.path / "earlier-steps"

    @property
    def ready_file(self) -> Path:
        """A file that exists while every model is served."""
        return self.path / "ready"

    @property
    def load_file(self) -> Path:
        """A file that is touched before each load over HTTP, to warn the proxy."""
        return self.path / "load"

    @property
    def shm_prefix(self) -> str:
        return _shm_prefix(self.path)

    def socket(self, endpoint: str) -> str:
        """The path of one of Triton's sockets. It goes through the descriptor, to stay within 107 bytes."""
        return f"/proc/self/fd/{self.descriptor}/{endpoint}.socket"

    @property
    def grpc_endpoint(self) -> tuple[str, int]:
        """A private server's, for any process of this user. Triton makes the port part of the file's name."""
        return f"unix:/proc/{os.getpid()}/fd/{self.descriptor}/grpc.socket", 1

    @property
    def grpc_url(self) -> str:
        return "{}:{}".format(*self.grpc_endpoint)

    def show_readiness(self, is_ready: bool) -> None:
        """Makes or removes the ready file. It does so by renaming, which works on a full disk."""
        absent = self.ready_file.with_name("not-ready")
        with suppress(FileNotFoundError):
            if is_ready:
                absent.rename(self.ready_file)
            else:
                self.ready_file.rename(absent)


@contextmanager
def run_folder() -> Iterator[RunFolder]:
    """A new folder, locked while this `serve` lives, so that the next can clear up after a killed one."""
    _remove_abandoned()
    with ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=_PREFIX)))
        with suppress(OSError):  # where there are no locks, nobody can take it for abandoned either
            fcntl.flock(stack.enter_context(_opened(path)), fcntl.LOCK_SH)
        folder = RunFolder(path, stack.enter_context(_opened(path)))
        folder.backends.mkdir()
        folder.earlier_steps.mkdir()
        folder.ready_file.touch()
        folder.show_readiness(False)
        yield folder


def remove_shared_memory(prefix: str) -> None:
    for path in SHARED_MEMORY.glob(f"{prefix}*"):
        with suppress(OSError):
            path.unlink()


def _remove_abandoned() -> None:
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError), _opened(path) as descriptor:
            # One with no backends is new, and about to be locked.
            if os.fstat(descriptor).st_uid == os.geteuid() and (path / _BACKENDS).exists():
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove_shared_memory(_shm_prefix(path))
                shutil.rmtree(path)


def _shm_prefix(path: Path) -> str:
    return f"{_RESERVED_SHM_PREFIX}boxwright_{path.name.removeprefix(_PREFIX)}_"


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
