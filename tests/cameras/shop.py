"""A shop on loopback: `watch` as a user runs it, a camera with a visitor, a broker and a webhook."""

import getpass
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import urllib3
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from boxwright_tools.server.supervisor import free_ports
from tests.support.programs import is_listening, require, run
from tests.support.waiting import wait_until

RED = (230, 20, 20)
# In the cameras' picture of 128x96. Walking right goes forward through the door, and ends at the till.
OUTSIDE, AT_THE_TILL = 16, 104
PLACES = {
    "lines": {"door": [48, 0, 48, 96]},
    "zones": {"queue": {"points": [80, 20, 127, 20, 127, 90, 80, 90], "linger_seconds": 1}},
}
BROKER_USER, BROKER_PASSWORD = "shop", "br0ker#p@ss/word"


class Visitor:
    """A camera's scene: a red blob that walks to `goal`."""

    def __init__(self):
        self.x = self.goal = OUTSIDE

    def __call__(self, _number):
        self.x += max(-2, min(2, self.goal - self.x))
        return [((self.x - 12, 30, self.x + 12, 70), RED)]


class Watching:
    """A `boxwright watch` process, on `folder`/shop.yaml."""

    def __init__(self, folder, server_url, **environment):
        (self.port,) = free_ports(1)
        self.file, self.state, self._log = folder / "shop.yaml", folder / "state", folder / "watch.log"
        self.url, self.key, self.process = f"http://127.0.0.1:{self.port}", None, None
        flags = ["--state", self.state, "--port", self.port, "--url", server_url]
        self._command = [sys.executable, "-m", "boxwright_tools", "watch", self.file, *flags]
        self._environment = os.environ | environment

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        status = self.stop()
        print(self.log, file=sys.stderr)
        assert exception[0] or (status == 0 and "Traceback" not in self.log)

    @property
    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def start(self):
        starts = self.log.count("ready: ")
        with self._log.open("a") as log:
            self.process = subprocess.Popen([*map(str, self._command)], env=self._environment, stderr=log)
        wait_until(lambda: self.log.count("ready: ") > starts or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.link = re.findall(r"ready: open (\S+)", self.log)[-1]
        self.key = self._environment.get("BOXWRIGHT_API_KEY") or self.link.partition("#key=")[2]

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(60)
        finally:
            self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def workers(self):
        found = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.Error):
                found += [child] * ("spawn_main" in " ".join(child.cmdline()))
        return found

    def call(self, method, path, body=None, headers=(), **options):
        headers = {"Authorization": f"Bearer {self.key}", **dict(headers)}
        return urllib3.request(
            method, self.url + path, json=body, headers=headers, timeout=60, retries=False, **options
        )

    def get(self, path):
        reply = self.call("GET", path)
        assert reply.status == 200, reply.data
        return reply.json() if reply.headers["Content-Type"] == "application/json" else reply.data

    def put(self, name, settings):
        reply = self.call("PUT", f"/cameras/{name}", settings)
        assert reply.status in (200, 201), reply.data
        return reply.json()

    def events(self, query=""):
        """All that match, in the order in which they happened."""
        page = {"events": [], "next": ""}
        events = []
        while page["next"] is not None:
            page = self.get(f"/events?limit=1000&{query}&before={page['next']}")
            events += page["events"]
        return events[::-1]

    def wait_until_online(self, name):
        wait_until(lambda: self.get(f"/cameras/{name}")["health"]["state"] == "online")


class Broker:
    """mosquitto, which needs a login, with a subscriber whose session outlasts its restarts."""

    def __init__(self, folder, certificate=None, subscribes=True):
        self.port, self.tls_port = free_ports(2)
        self.messages, self.process, self._subscribes = [], None, subscribes
        self._config, passwords = folder / "mosquitto.conf", folder / "mosquitto.passwords"
        run(require("mosquitto_passwd"), "-b", "-c", passwords, BROKER_USER, BROKER_PASSWORD)
        lines = [f"user {getpass.getuser()}", f"password_file {passwords}", "max_queued_messages 0"]
        lines += ["persistence true", f"persistence_location {folder}/", f"listener {self.port} 127.0.0.1"]
        if certificate:
            lines += [
                f"listener {self.tls_port} 127.0.0.1",
                f"certfile {certificate[0]}",
                f"keyfile {certificate[1]}",
            ]
        self._config.write_text("\n".join(lines) + "\n")

    def __enter__(self):
        self.start()
        self._subscriber = self._subscribes and self._subscribe("subscriber", self.messages)
        return self

    def __exit__(self, *_):
        if self._subscriber:
            self._subscriber.disconnect()
            self._subscriber.loop_stop()
        self.stop()

    def start(self):
        self.process = subprocess.Popen([require("mosquitto"), "-c", self._config], stderr=subprocess.DEVNULL)
        wait_until(lambda: is_listening(self.port))

    def stop(self):
        self.process.terminate()
        self.process.wait()

    def latest(self, topic):
        return next((each.payload for each in reversed(self.messages) if each.topic == topic), None)

    def events(self):
        return [json.loads(each.payload) for each in self.messages if each.topic == "boxwright/events"]

    def retained(self):
        """What a new subscriber is given."""
        client = self._subscribe("", messages := [])
        client.publish("end", "end", qos=1)
        wait_until(lambda: any(each.topic == "end" for each in messages))
        client.disconnect()
        client.loop_stop()
        return {each.topic: each.payload for each in messages if each.retain}

    def _subscribe(self, name, messages):
        client, subscribed = (
            Client(CallbackAPIVersion.VERSION2, name, clean_session=not name),
            threading.Event(),
        )
        client.username_pw_set(BROKER_USER, BROKER_PASSWORD)
        client.reconnect_delay_set(1, 1)
        client.on_message = lambda _client, _data, message: messages.append(message)
        client.on_subscribe = lambda *_: subscribed.set()
        client.connect("127.0.0.1", self.port)
        client.subscribe("#", qos=1)
        client.loop_start()
        assert subscribed.wait(60)
        return client


@contextmanager
def webhook():
    """It keeps the `events` and `logins` that it took. Set `status` to fail, or clear `awake` to hang."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.awake.wait()
            if (status := server.status) == 204:
                server.events.append(event)
                server.logins.add(self.headers["Authorization"])
            self.send_response(status)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/hook"
        server.events, server.logins, server.status, server.awake = [], set(), 204, threading.Event()
        server.handle_error = lambda *_: None  # `watch` may be killed in mid-request
        server.awake.set()
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.awake.set()
            server.shutdown()
