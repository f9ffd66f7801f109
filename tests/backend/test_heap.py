"""Freed memory goes back to the system, although `serve` has glibc keep it."""

import os
import subprocess
import sys

import pytest

from boxwright_tools.server.memory_needs import GLIBC_TUNABLES

# In a process of its own, since glibc reads its tunables at the start.
SCRIPT = """
import psutil
from boxwright.heap import Heap

def use_and_free():
    blocks = [b"x" * (1 << 20) for _ in range(100)]
    del blocks
    print(psutil.Process().memory_info().rss >> 20)

{steps}
print(psutil.Process().memory_info().rss >> 20)
"""
STEPS = {
    "loading": "use_and_free(); Heap()",
    "a burst": "heap = Heap(); use_and_free(); heap.release_if_grown()",
}


@pytest.mark.parametrize("cause", STEPS)
def test_what_was_freed_is_given_back(cause):
    printed = subprocess.check_output(
        [sys.executable, "-c", SCRIPT.format(steps=STEPS[cause])],
        env=os.environ | {"GLIBC_TUNABLES": GLIBC_TUNABLES},
    )
    kept_mib, left_mib = map(int, printed.split())
    assert kept_mib - left_mib > 80
