"""Opens every file that a command writes for its user. An earlier file gives way only to a whole new one.

| What is written | By | Where it goes |
|---|---|---|
| All at once | `write_whole` | A hidden file, which then takes the name |
| Bit by bit, until the inputs end | `Draft` | NAME.partial.SUFFIX, which takes the name once it is whole |
| Without end, and cannot be added to | `Recording` | The first of NAME, NAME-2, ... that is free |
| Lines without end | `Appender` | The end of whichever file has the name now |

A link is followed, and a new file gets the earlier one's owner and permissions. A pipe or a device has no
earlier content, and is written straight to.
"""

import errno
import io
import itertools
import os
import shutil
import stat
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from enum import IntEnum
from pathlib import Path

from boxwright.atomic_files import put_in_place, replacing, short_stem
from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import naming_failures, write_stdout

STDOUT = Path("/dev/stdout")
PARTIAL = ".partial"
_USUAL_MODE = 0o666
_MOST_LINKS = 40


class Ending(IntEnum):
    """How much of its content a file had when the command ended, from least to most."""

    NOTHING = 0
    STOPPED = 1  # by a signal or an error
    FLAWED = 2  # all that the inputs had to give, but some were bad
    WHOLE = 3


def write_whole(path: Path, content: bytes, name: Path | None = None) -> None:
    """Writes a whole file at once. Error messages call it `name`."""
    if is_stream(path):
        with Appender(path, name) as stream:
            stream.write(content)
        return
    with naming_failures(name or path), replacing(target := _writable_target(path)) as draft:
        _create([draft], like=target).write_bytes(content)


class Draft:
    """A file that gets its name only when it is finished. Write to `file`, close it, and call `finish`."""

    def __init__(self, path: Path) -> None:
        self.name = self.file = self._target = path
        if not is_stream(path):
            with naming_failures(path):
                self._target = _writable_target(path)
                partial = self._target.with_name(short_stem(self._target) + PARTIAL + self._target.suffix)
                self.file = _create(numbered(partial), like=self._target)

    def finish(self, ending: Ending) -> str | None:
        """Gives the draft its name, if it deserves it. Otherwise returns a notice of where the result is."""
        if self.file == self._target:
            return None
        if ending == Ending.NOTHING:
            self.file.unlink(missing_ok=True)
            return None
        has_earlier = self._target.exists()
        if ending == Ending.WHOLE or (ending == Ending.FLAWED and not has_earlier):
            try:
                put_in_place(self.file, self._target)
            except OSError as error:
                raise BoxwrightError(
                    f"cannot write {self.name}: {error.strerror}; the result is in {self.file}"
                ) from error
            return None
        return f"the partial result is in {self.file}" + f", and {self.name} is as it was" * has_earlier


class Recording:
    """A new file for output with no end, used like a `Draft`. It never overwrites another file."""

    def __init__(self, path: Path) -> None:
        self.name = self.file = path
        self.notice: str | None = None  # for the user, if it is not where they asked
        self._is_new = not is_stream(path)
        if self._is_new:
            with naming_failures(path):
                first = path if path.exists() else _writable_target(path)
                self.file = _create(numbered(first), like=path)
            if self.file != first:
                self.name, self.notice = self.file, f"{path} is kept, and this run writes {self.file}"

    def finish(self, ending: Ending) -> str | None:
        if self._is_new and ending == Ending.NOTHING:
            self.file.unlink(missing_ok=True)
        return None


class Appender:
    """Adds to the end of a file, with no buffer. Messages call it `name`.

    A log may be moved or emptied meanwhile, as logrotate does: each write goes to what has its name then.
    """

    def __init__(self, path: Path, name: Path | None = None, is_log: bool = False) -> None:
        self._path, self._name = path, name or path
        self._is_log = is_log and not is_stream(path)
        self._file: io.FileIO | None = None
        if is_stdout(path):
            return
        with naming_failures(self._name):
            self._file = self._open(_USUAL_MODE)
        if self._is_log and _ends_within_a_line(path):
            self.write(b"\n")

    def __enter__(self) -> "Appender":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._file:
            with naming_failures(self._name):
                self._file.close()

    def write(self, content: bytes) -> None:
        """Writes all of the content or, if the disk fills, none of it."""
        if self._file is None:
            write_stdout(content)
            return
        with naming_failures(self._name):
            if self._is_log and identity(self._path) != _inode(held := os.fstat(self._file.fileno())):
                self._file, moved = self._open(stat.S_IMODE(held.st_mode)), self._file
                moved.close()
            written = 0
            try:
                while written < len(content):
                    written += self._file.write(content[written:])
            except OSError:
                if written and self._file.seekable():
                    self._file.truncate(self._file.tell() - written)
                raise

    def _open(self, mode: int) -> io.FileIO:
        if (descriptor := _descriptor(self._path)) is not None:
            # Opened by name, it would have a position of its own, and the two would write over each other.
            return io.FileIO(os.dup(descriptor), "w")
        if self._is_log:
            _writable_target(self._path)
        return io.FileIO(self._path, "a", opener=lambda path, flags: os.open(path, flags, mode))


def check_writable(path: Path) -> None:
    """Raises if the file could not be written. Call it before long work. It makes no file or folder."""
    if not is_stream(path):
        with naming_failures(path):
            _check_earlier(path)
            check_folder(_link_target(path).parent)


def check_folder(folder: Path) -> None:
    """Raises unless the folder takes new files, or can be made. It does not make it."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.lexists(each))
    if not nearest.is_dir():
        raise BoxwrightError(f"cannot make the folder {folder}: {nearest} is a file")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise BoxwrightError(f"cannot write in {folder}: {os.strerror(errno.EACCES)}")


def overwritten(outputs: Iterable[Path], inputs: Iterable[Path]) -> Path | None:
    """The first output that is also an input, by whatever name."""
    earlier = {identity(path): path for path in outputs if os.path.exists(path)}  # noqa: PTH110 (it never raises)
    return next(filter(None, (earlier.get(identity(path)) for path in inputs)), None) if earlier else None


def identity(path: Path) -> Hashable:
    """A value that is equal for all the names of one file, whether or not the file exists yet."""
    try:
        return _inode(path.stat())
    except OSError:
        return os.path.realpath(path)


def is_stdout(path: Path) -> bool:
    with suppress(OSError):
        return path == STDOUT or (_descriptor(path) is not None and identity(path) == _inode(os.fstat(1)))
    return False


def is_stream(path: Path) -> bool:
    """Whether it is a pipe, a device or a shell's descriptor, which can be neither rewritten nor renamed."""
    with suppress(OSError):
        if path == STDOUT or _descriptor(path) is not None:
            return True
        return stat.S_IFMT(path.stat().st_mode) not in (stat.S_IFREG, stat.S_IFDIR)
    return False


def numbered(path: Path) -> Iterator[Path]:
    """a.mp4, a-2.mp4, a-3.mp4, ..."""
    yield path
    yield from (path.with_stem(f"{path.stem}-{copy}") for copy in itertools.count(2))


def _descriptor(path: Path) -> int | None:
    """The file descriptor that a name such as /dev/stderr or /dev/fd/3 stands for."""
    descriptors = os.path.realpath("/dev/fd")
    for _ in range(_MOST_LINKS):
        if path.name.isdecimal() and os.path.realpath(path.parent) == descriptors:
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def _inode(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _link_target(path: Path) -> Path:
    return Path(os.path.realpath(path)) if path.is_symlink() else path


def _check_earlier(path: Path) -> None:
    """Refuses a folder or a read-only file, which a rename would otherwise replace."""
    with suppress(FileNotFoundError):
        if stat.S_ISDIR(path.stat().st_mode):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))


def _writable_target(path: Path) -> Path:
    """What `path` leads to, in a folder that is made if need be."""
    _check_earlier(path)
    target = _link_target(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


def _create(names: Iterable[Path], like: Path) -> Path:
    """An empty file with the first name that is free. No more people can read it than can read `like`."""
    earlier = like.stat() if like.exists() else None
    for name in names:
        try:
            name.touch(0o600 if earlier else _USUAL_MODE, exist_ok=False)
        except FileExistsError:
            continue
        if earlier:
            _copy_access(like, earlier, name)
        return name
    raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))


def _copy_access(earlier: Path, status: os.stat_result, new: Path) -> None:
    """Copies the owner and permissions, as far as this user and the system allow."""
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError, AttributeError):
            os.chown(new, owner, group)
    with suppress(OSError):
        shutil.copystat(earlier, new)  # with any access list
        new.chmod(stat.S_IMODE(status.st_mode) | stat.S_IWUSR)
        new.touch()


def _ends_within_a_line(path: Path) -> bool:
    """Whether the last line has no line break, as after a power cut."""
    with suppress(OSError), path.open("rb") as file:  # it is empty, or may only be written
        file.seek(-1, os.SEEK_END)
        return file.read() != b"\n"
    return False
