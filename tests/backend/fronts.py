"""A front in this process, with a real runner."""

import os
from contextlib import closing, contextmanager
from functools import partial

from boxwright.runner import sockets
from boxwright.runner.watchdog import Watchdog
from boxwright.serving.fronts import FusedFront
from boxwright.serving.runners import Runners


@contextmanager
def fused_front(prepared, folder):
    prepared.save(folder)
    address_of = partial(sockets.address_of, os.getpid(), str(folder), b"")
    with closing(Watchdog(address_of(0), "fused", [folder], 0, os.getpid(), 120)) as watchdog:
        watchdog.wait_until_loaded()
        with closing(FusedFront(prepared.manifest, Runners(address_of, 0, True), False)) as front:
            yield front
