"""Running other programs, and the `boxwright` command as a user does."""

import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]


def require(program):
    return shutil.which(program) or pytest.skip(f"needs {program} on PATH")


def run(*command, **options):
    """The command's stdout. It must succeed."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command} ended with {done.returncode}:\n{done.stdout}\n{done.stderr}"
    return done.stdout


def port_flags(http, grpc, metrics):
    return [f"--http-port={http}", f"--grpc-port={grpc}", f"--metrics-port={metrics}"]


def is_listening(port, host="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


@contextmanager
def in_background(command, is_ready, **options):
    """Yields the process once `is_ready()`. At the end, it and its children are stopped."""
    process = subprocess.Popen(list(map(str, command)), start_new_session=True, **options)
    try:
        while not is_ready():
            assert process.poll() is None, f"{command} ended with {process.returncode}"
            time.sleep(0.2)
        yield process
    finally:
        process.terminate()
        try:
            process.wait(60)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
