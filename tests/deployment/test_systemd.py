"""The manual's systemd unit, which is checked but never run."""

import configparser
import subprocess
import sys
from pathlib import Path

from tests.docs.pages import blocks
from tests.support.commands import parse_command
from tests.support.programs import require


def test_the_unit_is_valid_and_may_write_where_watch_does(tmp_path):
    ((_, text),) = blocks("docs/watch.md", "ini")
    unit = configparser.ConfigParser()
    unit.read_string(text)
    program, *arguments = unit["Service"]["ExecStart"].split()
    watch = parse_command(arguments)
    writable = Path("/var/lib", unit["Service"]["StateDirectory"])
    assert Path(watch["file"]).parent == Path(watch["state"]).parent == writable

    (path := tmp_path / "watch.service").write_text(text.replace(program, sys.executable))
    done = subprocess.run([require("systemd-analyze"), "verify", path], capture_output=True, text=True)
    # An unknown setting is only a warning, which names the file.
    assert done.returncode == 0 and path.name not in done.stderr, done.stderr
