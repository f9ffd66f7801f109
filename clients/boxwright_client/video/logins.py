"""Keeps a wrong password from being tried again and again, which makes cameras lock the account.

The record is a folder of small files, so that a command's workers share it, and it outlives any of them.
"""

import atexit
import hmac
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from boxwright_client.errors import LoginRefusedError
from boxwright_client.video.sources import Source

# Hikvision's and Dahua's lock an account after five to seven failures in a row.
PAUSE_S = 15 * 60
# A recorder's channels share one account. One refusal may concern only its channel, but not two.
_REFUSED_CHANNELS = 2
# For this long after a login has worked, the account's other channels need not take turns.
_TRUSTED_S = 10
# A channel that hangs must not hold up the others for long. A refusal comes sooner than this.
_LONGEST_WAIT_S = 5
_POLL_S = 0.05


class Ledger(NamedTuple):
    folder: Path
    key: bytes  # never written, so that the files' names give no password away

    def name_for(self, text: str) -> str:
        return hmac.digest(self.key, os.fsencode(text), "sha256").hex()


_ledger: Ledger | None = None
_making = threading.Lock()


def current_ledger() -> Ledger:
    """The process that makes it removes it at its exit."""
    global _ledger
    with _making:
        if _ledger is None:
            _ledger = Ledger(Path(tempfile.mkdtemp(prefix="boxwright-logins-")), os.urandom(32))
            atexit.register(shutil.rmtree, _ledger.folder, ignore_errors=True)
        return _ledger


def adopt_ledger(ledger: Ledger) -> None:
    """For a worker, with its parent's."""
    global _ledger
    _ledger = ledger


@contextmanager
def login_attempt(source: Source) -> Iterator[None]:
    """Wraps the opening of a URL. If its password was lately refused, this raises that refusal instead."""
    if not source.has_password:
        yield
        return
    ledger = current_ledger()
    account = ledger.folder / ledger.name_for(
        source.address.split("/")[2] if source.has_login else source.address
    )
    channel = account / ledger.name_for(source.address)
    refused, worked = channel.with_suffix(".refused"), channel.with_suffix(".worked")
    # Also when something that tidies temporary files has removed them.
    ledger.folder.mkdir(0o700, exist_ok=True)
    account.mkdir(exist_ok=True)
    with _turn(account, refused):
        try:
            yield
        except LoginRefusedError as error:
            # With an account that works elsewhere, a channel that has never opened is only forbidden.
            is_about_password = worked.exists() or not (account / "accepted").exists()
            with suppress(OSError):  # a full disk must not hide the refusal
                refused.write_text(str(error), "utf-8")
                if is_about_password:
                    channel.with_suffix(".against").write_text(str(error), "utf-8")
            raise
        with suppress(OSError):
            worked.touch()
            (account / "accepted").touch()
            for refusal in account.glob("*.against"):
                refusal.unlink(missing_ok=True)


@contextmanager
def _turn(account: Path, refused: Path) -> Iterator[None]:
    """Until an account is known to work, its channels log in one at a time."""
    trying, deadline = account / "trying", time.monotonic() + _LONGEST_WAIT_S
    _raise_if_refused(account, refused)
    while not _is_recent(account / "accepted", _TRUSTED_S):
        try:
            trying.touch(exist_ok=False)
        except FileExistsError:
            if time.monotonic() < deadline:
                time.sleep(_POLL_S)
                continue
        except OSError:  # a full disk
            break
        try:
            _raise_if_refused(account, refused)
            yield
        finally:
            trying.unlink(missing_ok=True)
        return
    yield


def _raise_if_refused(account: Path, refused: Path) -> None:
    if not _is_recent(refused, PAUSE_S):
        against = [each for each in account.glob("*.against") if _is_recent(each, PAUSE_S)]
        if len(against) < _REFUSED_CHANNELS:
            return
        refused = against[0]
    with suppress(FileNotFoundError):
        raise LoginRefusedError(refused.read_text("utf-8") or "cannot open it: it has refused the login")


def _is_recent(path: Path, seconds: float) -> bool:
    try:
        return abs(time.time() - path.stat().st_mtime) < seconds
    except FileNotFoundError:
        return False
