"""`boxwright serve` as a process of its own, as users run it."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.client import HTTPConnection

import psutil
from tritonclient.grpc import InferenceServerClient

from boxwright_tools.server import launcher
from boxwright_tools.server.supervisor import free_ports
from tests.support.programs import port_flags
from tests.support.waiting import wait_until

BOXWRIGHT = [sys.executable, "-m", "boxwright_tools"]


def http_status(url, route, method="GET", body=None):
    connection = HTTPConnection(url, timeout=30)
    try:
        connection.request(method, route, body)
        return connection.getresponse().status
    except OSError:
        return None
    finally:
        connection.close()


# Its guard exports no function, and so has no effect on Triton.
INERT_GUARD_COMPILER = "cc -fvisibility=hidden"


class Serve:
    def __init__(self, repo, options, variables):
        ports = free_ports(3)
        self.http_url, self.grpc_url, self.metrics_url = (f"127.0.0.1:{port}" for port in ports)
        command = [*BOXWRIGHT, "serve", f"--repo={repo}", *port_flags(*ports), *options]
        # Wrapped, so that it ends if pytest is killed.
        wrapped = [*launcher.launcher_command(launcher.EXIT_WITH_PARENT), *command]
        self.process = subprocess.Popen(
            wrapped, stderr=subprocess.PIPE, text=True, env=os.environ | variables, start_new_session=True
        )
        self.lines = []
        self._reader = threading.Thread(
            target=lambda: [self.lines.append(line) for line in self.process.stderr]
        )
        self._reader.start()

    def said(self, words):
        return any(words in line for line in list(self.lines))

    def wait(self):
        status = self.process.wait(60)
        self._reader.join()
        return status

    def triton(self):
        (child,) = set(psutil.Process(self.process.pid).children()) - set(self.proxies())
        return child

    def proxies(self):
        children = psutil.Process(self.process.pid).children()
        return [child for child in children if "boxwright_tools.server.proxy.main" in child.cmdline()]

    def worker(self, group):
        return next(
            child for child in self.triton().children() if f"{group}_" in " ".join(child.cmdline()[-2:])
        )

    def readiness(self):
        """Of the whole server, over HTTP and over gRPC."""
        with InferenceServerClient(self.grpc_url) as client:
            return http_status(self.http_url, "/v2/health/ready") == 200, client.is_server_ready()

    def is_ready(self, model):
        return http_status(self.http_url, f"/v2/models/{model}/ready") == 200


@contextmanager
def serve(repo, *options, wait=True, **variables):
    server = Serve(repo, options, variables)
    try:
        if wait:
            wait_until(lambda: server.said("ready: ") or server.process.poll() is not None, 280)
            assert server.said("ready: ")
        yield server
    finally:
        server.process.terminate()
        server.wait()
        server.process.stderr.close()
        print("".join(server.lines))
