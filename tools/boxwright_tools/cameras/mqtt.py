"""Publishes events to a broker, and keeps its retained topics in step with the cameras."""

import hashlib
import json
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from typing import Any
from urllib.parse import unquote, urlsplit

from paho.mqtt.client import Client, MQTTMessageInfo
from paho.mqtt.enums import CallbackAPIVersion

from boxwright_tools.cameras.delivery import Courier, DeliveryError
from boxwright_tools.cameras.event_search import StoredEvent
from boxwright_tools.cameras.mqtt_topics import Payload, alert_topic, retained_topics
from boxwright_tools.cameras.settings import ALERTS
from boxwright_tools.cameras.watched_camera import WatchedCamera

_PORTS = {"mqtt": 1883, "mqtts": 8883}
_AT_LEAST_ONCE = 1
_KEEP_ALIVE_S = 15
_CONNECT_S = 10
_REFRESH_S = 0.25
_MOST_UNACKNOWLEDGED = 1000
_RETAINED_AT_ONCE = 8  # which an alert may have to wait for


class MqttCourier(Courier):
    """Each connection gets a new client, so that the history is the only queue."""

    def __init__(self, cameras: Callable[[], Iterable[WatchedCamera]], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._cameras = cameras
        self._available = f"{self.receiver.prefix}/available"

    def _deliver(self) -> None:
        client = self._connect()
        self._note_success()
        # Each message, with the number of the last event that is delivered once the broker has it.
        self._sent: deque[tuple[MQTTMessageInfo, int]] = deque()
        self._retained: dict[str, Payload] = dict.fromkeys(json.loads(self.place.retained_topics))
        self._changed: dict[str, Payload] = {}  # retained messages that are yet to be sent
        next_refresh = 0.0
        try:
            self._publish(client, self._available, "online", retain=True)
            while not self._stopped.is_set():
                if not client.is_connected():
                    raise DeliveryError("the connection broke")
                if len(self._sent) > _MOST_UNACKNOWLEDGED:
                    self._stopped.wait(0.01)
                else:
                    if time.monotonic() > next_refresh:
                        next_refresh = time.monotonic() + _REFRESH_S
                        self._refresh_retained(client)
                    self._publish_changed(client, _RETAINED_AT_ONCE)
                    self._publish_events(client, self._read(0 if self._changed else _REFRESH_S))
                self._take_acknowledgements()
            self._refresh_retained(client)
            self._publish_changed(client, len(self._changed))
            with suppress(RuntimeError):
                client.publish(self._available, "offline", _AT_LEAST_ONCE, retain=True).wait_for_publish(1)
        finally:
            client.disconnect()
            client.loop_stop()

    def _connect(self) -> Client:
        url = urlsplit(self.receiver.url)
        # The same in each run, so that the broker ends a dead run's connection, and sends its will, first.
        identity = f"{socket.gethostname()} {self._folder.path} {self.name} {self.receiver.prefix}"
        client_id = f"boxwright{hashlib.sha256(identity.encode()).hexdigest()[:14]}"
        client = Client(CallbackAPIVersion.VERSION2, client_id, reconnect_on_failure=False)
        client.will_set(self._available, "offline", _AT_LEAST_ONCE, retain=True)
        client.max_inflight_messages = 0
        if url.username:
            client.username_pw_set(unquote(url.username), url.password and unquote(url.password))
        if url.scheme == "mqtts":
            client.tls_set_context(self.receiver.tls_context())
        answers, answered = [], threading.Event()

        def note_answer(_client: Client, _data: object, _flags: object, reason: object, *_: object) -> None:
            answers.append(reason)
            answered.set()

        client.on_connect = client.on_disconnect = note_answer
        client.on_socket_open = _send_at_once
        try:
            client.connect(url.hostname or "", url.port or _PORTS[url.scheme], _KEEP_ALIVE_S)
        except ssl.SSLCertVerificationError as error:
            raise DeliveryError(
                f"its certificate is not trusted ({error.verify_message}): give it as `ca`"
            ) from None
        except OSError as error:
            raise DeliveryError(f"cannot connect ({error.strerror or 'no answer in time'})") from None
        client.loop_start()
        answered.wait(_CONNECT_S)
        client.on_connect = client.on_disconnect = None
        if not client.is_connected():
            client.disconnect()
            client.loop_stop()
            reason = answers[0] if answers else "no answer in time"
            raise DeliveryError(f"the broker did not let it in ({reason}): check the login, scheme and port")
        return client

    def _publish(
        self, client: Client, topic: str, payload: Payload, retain: bool = False, through: int = 0
    ) -> None:
        self._sent.append((client.publish(topic, payload, _AT_LEAST_ONCE, retain), through))

    def _publish_events(self, client: Client, events: list[StoredEvent]) -> None:
        prefix = self.receiver.prefix
        for event in events:
            if self.receiver.home_assistant and event.kind in ALERTS:
                alert = json.dumps({"event_type": event.kind, **json.loads(event.json)})
                self._publish(client, alert_topic(prefix, event.camera), alert)
            self._publish(client, f"{prefix}/events", event.json, through=event.number)

    def _take_acknowledgements(self) -> None:
        delivered = self.place.last_number
        while self._sent and not self._sent[0][0].rc and self._sent[0][0].is_published():
            delivered = max(delivered, self._sent.popleft()[1])
        self._note_delivered(delivered if self._sent else self._read_through)

    def _publish_changed(self, client: Client, most: int) -> None:
        for topic in list(islice(self._changed, most)):
            self._publish(client, topic, self._changed.pop(topic), retain=True)

    def _refresh_retained(self, client: Client) -> None:
        """An empty message clears a topic whose camera or place is gone, even if it went between runs."""
        wanted = retained_topics(self.receiver, self._cameras())
        for topic in self._retained.keys() - wanted.keys():
            self._changed.pop(topic, None)
            self._publish(client, topic, "", retain=True)
        for topic, payload in wanted.items():
            if payload is not None and payload != self._retained.get(topic):
                self._changed[topic] = payload
        if wanted.keys() != self._retained.keys():
            self._note_retained({*wanted})
        self._retained = wanted


def _send_at_once(_client: Client, _data: object, connection: Any) -> None:
    """Otherwise an alert may wait 40 ms for the broker to acknowledge the message before it."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
