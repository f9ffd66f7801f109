import shutil
import subprocess
import sys

import pytest

from tests.support.programs import CHECKOUT, require


def make_environment(folder, *pythons):
    shutil.copy(CHECKOUT / "Makefile", folder)
    command = [require("make"), ".venv/bin/pip", f"PYTHON={' '.join(map(str, pythons))}"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.fixture
def too_new(tmp_path):
    """A Python that says it is 3.13."""
    script = tmp_path / "python3.13"
    pretend = "import sys; sys.version_info = (3, 13, 0); exec(sys.argv[2])"
    script.write_text(f"#!/bin/sh\nexec '{sys.executable}' -c '{pretend}' \"$@\"\n")
    script.chmod(0o755)
    return script


def test_make_passes_over_pythons_that_triton_cannot_use(tmp_path, too_new):
    done = make_environment(tmp_path, too_new, "no-such-python", sys.executable)
    assert f"with {sys.executable}:" in done.stdout
    assert (tmp_path / ".venv" / "bin" / "pip").exists()


def test_make_says_which_python_to_install(tmp_path, too_new):
    done = make_environment(tmp_path, too_new)
    assert done.returncode != 0
    assert "needs Python 3.10, 3.11 or 3.12" in done.stderr
    assert not (tmp_path / ".venv").exists()
