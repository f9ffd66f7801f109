"""The chart's own nginx configuration, in front of two real servers that a stand-in for cluster DNS names."""

import os
import re
import socket
import socketserver
import struct
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import yaml

from boxwright_client import Client
from boxwright_tools.repository import publish
from boxwright_tools.server.supervisor import free_ports
from tests.deployment.chart import CHART, render
from tests.support.graphs import blob_detector, blob_picture
from tests.support.programs import in_background, is_listening, port_flags, require
from tests.support.server import with_serving

HOSTS = ("127.0.0.2", "127.0.0.3")
# The chart's headless Service, as DNS writes it, then type A and class IN.
QUESTION = b"\x0ceyes-servers\x04shop\x03svc\x07cluster\x05local\x00\x00\x01\x00\x01"
# Over nginx's default limit of 1 MB for a request.
PICTURE = blob_picture(600, 800, ((200, 100, 600, 400), (255, 0, 0)))


class HeadlessService(socketserver.BaseRequestHandler):
    def handle(self):
        query, connection = self.request
        hosts = list(self.server.ready) if query[12:] == QUESTION else []
        header = query[:2] + struct.pack("!5H", 0x8180, 1, len(hosts), 0, 0)
        records = [struct.pack("!3HIH", 0xC00C, 1, 1, 1, 4) + socket.inet_aton(host) for host in hosts]
        connection.sendto(header + query[12:] + b"".join(records), self.client_address)


class Cluster:
    def __init__(self, stack, folder):
        nginx = _recent_nginx()
        self.dns = stack.enter_context(socketserver.UDPServer(("127.0.0.1", 0), HeadlessService))
        self.dns.ready = [HOSTS[0]]
        threading.Thread(target=self.dns.serve_forever, daemon=True).start()
        stack.callback(self.dns.shutdown)
        *self.ports, self.http_port, self.grpc_port = free_ports(5)
        (folder / "nginx.conf").write_text(self._configuration(folder))
        publish(folder / "models", "blobs", with_serving(blob_detector(), layout="fused"))
        self.servers = {host: stack.enter_context(self._server(folder / "models", host)) for host in HOSTS}
        # Started by root, nginx would give its workers a user who cannot reach the test's folder.
        settings = "daemon off;" + (" user root;" if os.geteuid() == 0 else "")
        command = [nginx, "-e", "stderr", "-c", folder / "nginx.conf", "-g", settings]
        stack.enter_context(in_background(command, lambda: is_listening(self.grpc_port)))

    def metrics(self, host):
        with urllib.request.urlopen(f"http://{host}:{self.ports[2]}/metrics") as reply:
            return reply.read().decode()

    def answered(self, host):
        return int(re.search(r'nv_inference_request_success\{model="blobs"\S+ (\d+)', self.metrics(host))[1])

    def _server(self, repo, host):
        serve = [sys.executable, "-m", "boxwright_tools", "serve", "--repo", repo, "--host", host]
        return in_background([*serve, *port_flags(*self.ports)], lambda: is_listening(self.ports[2], host))

    def _configuration(self, folder):
        objects = render({"balancer.resolver": f"127.0.0.1:{self.dns.server_address[1]}"})
        text = objects["ConfigMap", "eyes-balancer"]["data"]["nginx.conf"]
        for theirs, ours in {
            "/tmp/": f"{folder}/",
            "listen 8000;": f"listen 127.0.0.1:{self.http_port};",
            "listen 8001;": f"listen 127.0.0.1:{self.grpc_port};",
            ":8000 resolve": f":{self.ports[0]} resolve",
            ":8001 resolve": f":{self.ports[1]} resolve",
        }.items():
            assert theirs in text
            text = text.replace(theirs, ours)
        return text


def _recent_nginx():
    nginx = require("nginx")
    version = re.search(r"/([\d.]+)", subprocess.run([nginx, "-v"], capture_output=True, text=True).stderr)[1]
    if tuple(map(int, version.split("."))) < (1, 27, 3):
        pytest.skip(f"needs nginx 1.27.3 or later, not {version}")
    return nginx


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ExitStack() as stack:
        yield Cluster(stack, tmp_path_factory.mktemp("cluster"))


def test_http_passes_through(cluster):
    with Client(f"http://127.0.0.1:{cluster.http_port}") as client:
        assert list(client.detect("blobs", PICTURE).labels) == ["red"]


def test_servers_export_the_metrics_that_the_autoscaling_rule_reads(cluster):
    (rule,) = yaml.safe_load((CHART.parent / "prometheus-adapter.yaml").read_text())["rules"]["custom"]
    wanted = set(re.findall(r"(?:nv|boxwright)_\w+", rule["metricsQuery"]))
    assert len(wanted) == 4
    assert wanted <= set(re.findall(r"^(\w+)\{", cluster.metrics(HOSTS[0]), re.MULTILINE))


def test_one_connection_reaches_a_new_pod_and_loses_nothing_when_the_old_one_stops(cluster):
    old, new = HOSTS
    finished = threading.Event()
    with Client(f"127.0.0.1:{cluster.grpc_port}") as client, ThreadPoolExecutor(2) as pool:

        def send():
            while not finished.wait(0.02):
                assert list(client.detect("blobs", PICTURE).labels) == ["red"]

        def wait_for_answers(host):
            wanted = cluster.answered(host) + 10
            while cluster.answered(host) < wanted and not any(sender.done() for sender in senders):
                time.sleep(0.1)

        senders = [pool.submit(send) for _ in range(2)]
        try:
            wait_for_answers(old)
            assert cluster.answered(new) == 0
            cluster.dns.ready = [old, new]
            wait_for_answers(new)
            wait_for_answers(old)
            # Harsher than the chart, which waits for DNS to change before it sends the signal.
            cluster.servers[old].terminate()
            cluster.dns.ready = [new]
            assert cluster.servers[old].wait() == 0
            wait_for_answers(new)
        finally:
            finished.set()
        for sender in senders:
            sender.result()
