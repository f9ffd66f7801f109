"""The retained MQTT topics of each camera, with those by which Home Assistant discovers its entities."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any
from urllib.parse import quote

from boxwright_tools.cameras.settings import ALERTS, Receiver
from boxwright_tools.cameras.watched_camera import WatchedCamera

Payload = str | bytes | None  # None leaves whatever the broker holds

_DISCOVERY_PREFIX = "homeassistant"


def retained_topics(receiver: Receiver, cameras: Iterable[WatchedCamera]) -> dict[str, Payload]:
    topics: dict[str, Payload] = {}
    for camera in cameras:
        start, counts = _topic(receiver.prefix, camera.name), camera.counts()
        if receiver.home_assistant:
            readings = tuple((place, key) for place, state in counts.items() for key in state)
            topics |= _discovery(receiver.prefix, camera.name, readings)
        topics[f"{start}/status"] = "online" if camera.health["state"] == "online" else "offline"
        topics[f"{start}/snapshot"] = camera.snapshot
        topics |= {f"{_topic(start, place)}/state": json.dumps(state) for place, state in counts.items()}
    return topics


def alert_topic(prefix: str, camera: str) -> str:
    return f"{_topic(prefix, camera)}/alert"


def _topic(start: str, name: str) -> str:
    """A name stays one level, and is never a wildcard. Brokers hang up on unprintable characters."""
    return f"{start}/" + "".join(
        sign if sign.isprintable() and sign not in "/+#%" else quote(sign, "", errors="replace")
        for sign in name
    )


@lru_cache(maxsize=512)
def _discovery(prefix: str, camera: str, readings: tuple[tuple[str, str], ...]) -> dict[str, str]:
    """One device for the camera, and one message for each of its entities."""
    device = {"identifiers": [_identifier(prefix, camera)], "name": camera, "manufacturer": "Boxwright"}
    messages = {}
    for component, key, config in _entities(prefix, camera, readings):
        unique_id = _identifier(prefix, camera, *key)
        shared = {
            "unique_id": unique_id,
            "device": device,
            "availability": [{"topic": f"{prefix}/available"}],
        }
        messages[f"{_DISCOVERY_PREFIX}/{component}/{unique_id}/config"] = json.dumps(shared | config)
    return messages


def _entities(
    prefix: str, camera: str, readings: Iterable[tuple[str, str]]
) -> Iterator[tuple[str, tuple[str, ...], dict[str, Any]]]:
    start = _topic(prefix, camera)
    status = {"state_topic": f"{start}/status", "payload_on": "online", "payload_off": "offline"}
    yield "binary_sensor", ("status",), {"name": "Status", "device_class": "connectivity", **status}
    yield "image", ("snapshot",), {"name": "Snapshot", "image_topic": f"{start}/snapshot"}
    alerts = {"state_topic": alert_topic(prefix, camera), "event_types": sorted(ALERTS)}
    yield "event", ("alert",), {"name": "Alert", **alerts}
    for place, key in readings:
        config: dict[str, Any] = {
            "name": f"{place} {key}",
            "state_topic": f"{_topic(start, place)}/state",
            "value_template": f"{{{{ value_json.{key} }}}}",
            "state_class": "measurement" if key == "inside" else "total_increasing",
        }
        if key == "inside":  # which is unknown while the camera is away
            topics = (f"{prefix}/available", f"{start}/status")
            config |= {"availability": [{"topic": topic} for topic in topics], "availability_mode": "all"}
        yield "sensor", (place, key), config


def _identifier(*names: str) -> str:
    """Home Assistant takes few characters, so a hash keeps apart the names that differ in others."""
    readable = re.sub(r"[^a-zA-Z0-9]+", "_", " ".join(names))[:80]
    return f"{readable}_{hashlib.sha256(json.dumps(names).encode()).hexdigest()[:8]}"
