"""A script: become the command given, having asked Linux to end it when the thread that started it is gone.

So even a `serve` that is killed outright leaves no server holding the ports and the GPU.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    os.execv(sys.argv[1], sys.argv[1:])
