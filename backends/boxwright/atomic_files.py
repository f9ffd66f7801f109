"""Atomic writing: a file is written under another name, and takes its own name only once it is whole.

A reader, such as a running server, sees all of the old content or all of the new. So does whoever comes after
a crash.
"""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# File systems allow 255 bytes in a name, and a draft's name is longer than its file's.
_MOST_STEM_BYTES = 200


@contextmanager
def replacing(path: Path, draft: Path | None = None) -> Iterator[Path]:
    """Gives the block a path to write, which then replaces `path`. If the block fails, `path` is untouched.

    By default the draft is a hidden file beside `path`, with a name that no other writer has.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft or path.with_name(f".{short_stem(path)}.{secrets.token_hex(6)}")
    try:
        yield draft
        put_in_place(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def put_in_place(draft: Path, path: Path) -> None:
    """Renames a finished draft to `path`."""
    # A power cut just after the rename could lose both files. With no earlier file, there is no need to wait.
    if path.exists():
        flush_to_disk(draft)
    draft.replace(path)


def flush_to_disk(path: Path) -> None:
    """Waits until a file, or a folder's list of names, would survive a power cut."""
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def short_stem(path: Path) -> str:
    """The file's stem, cut so that there is room to add to it."""
    return os.fsencode(path.stem)[:_MOST_STEM_BYTES].decode(errors="ignore")
