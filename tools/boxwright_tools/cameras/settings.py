"""What the YAML file of `watch` says. Messages give line numbers, and never quote an address."""

import math
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, get_args
from urllib.parse import urlsplit

from yaml import MappingNode, Node, ScalarNode, SequenceNode

from boxwright_client import InvalidInputError, ModelDescription, ModelNotFoundError
from boxwright_client.contract import WHOLE_PICTURE_TASKS
from boxwright_client.video import yaml_nodes
from boxwright_client.video.cameras import Camera, CameraDefaults, CameraPlan, checked_rate
from boxwright_client.video.news import EventKind
from boxwright_client.video.sources import checked_ca, expand_variables, with_escaped_login
from boxwright_client.video.sources_file import SHARED_READERS, parse_cameras
from boxwright_client.video.yaml_nodes import located, read_number, read_switch, read_text, wrong
from boxwright_client.wire import make_query

EVENT_KINDS: tuple[str, ...] = get_args(EventKind)
ALERTS = frozenset({"linger", "crowd"})
CLIP_MARGIN_S = 5.0
_HELD_VIDEO_S = 2 * CLIP_MARGIN_S + 2
_SECTIONS = ("cameras", "notify", "keep", "snapshots")
_SCHEMES = {"mqtt": ("mqtt", "mqtts"), "webhook": ("http", "https")}


class Keep(NamedTuple):
    days: float = 30
    gigabytes: float = 20

    @property
    def seconds(self) -> float:
        return self.days * 86400

    @property
    def bytes(self) -> float:
        return self.gigabytes * 1e9


@dataclass(frozen=True)
class Receiver:
    """A broker or a webhook."""

    url: str = field(repr=False)
    events: frozenset[str] = frozenset(EVENT_KINDS)
    ca: Path | None = None
    prefix: str = "boxwright"
    home_assistant: bool = False

    @property
    def is_broker(self) -> bool:
        return self.url.startswith("mqtt")

    def tls_context(self) -> ssl.SSLContext:
        return ssl.create_default_context(cafile=self.ca)


@dataclass(frozen=True, eq=False)
class WatchSettings:
    defaults: CameraDefaults  # its model is empty if the file names none
    cameras: dict[str, Camera]
    camera_nodes: dict[str, tuple[Node, Node]]  # each one's name and settings, as they are written
    receivers: dict[str, Receiver]
    keep: Keep
    snapshots: frozenset[str]

    def model_of(self, name: str, served: Mapping[str, ModelDescription]) -> ModelDescription:
        """With none named, it is the server's only detector."""
        wanted = self.defaults.model_of(self.cameras[name])
        detectors = [each.name for each in served.values() if each.task not in WHOLE_PICTURE_TASKS]
        if (chosen := wanted or (detectors[0] if len(detectors) == 1 else "")) in served:
            return served[chosen]
        fault = f"the server has no model {wanted!r}" if wanted else "name its `model`"
        raise ModelNotFoundError(f"{fault} (it serves {', '.join(served) or 'none'})")

    def plan(self, name: str, served: Mapping[str, ModelDescription]) -> CameraPlan:
        model = self.model_of(name, served)
        plan = self.defaults.plan(self.cameras[name], model)
        query = plan.stream.query._replace(model=model.name)
        return plan._replace(stream=plan.stream._replace(query=query, keep_s=_HELD_VIDEO_S))


def parse_settings(document: Node, folder: Path) -> WatchSettings:
    """Paths are relative to `folder`."""
    if not isinstance(document, MappingNode):
        raise wrong(document, "the file must have settings such as `model:` and `cameras:`")
    nodes = yaml_nodes.settings_of("the file", document, "", (*_SECTIONS, *SHARED_READERS))
    sections = {name: nodes.pop(name) for name in _SECTIONS if name in nodes}
    shared = yaml_nodes.read_settings(nodes, SHARED_READERS)
    model, max_fps = shared.pop("model", ""), shared.pop("max_fps", None)
    for word, node in nodes.items():
        with located(node, word):
            checked_rate(max_fps if word == "max_fps" else None)
            make_query(model, {word: shared[word]} if word in shared else {}, masks=False)
    with located(document, "the file"):
        query = make_query(model, shared, masks=False)
    empty = MappingNode("", [])
    listed, notify = sections.pop("cameras", empty), sections.pop("notify", empty)
    rest = yaml_nodes.read_settings(sections, {"keep": _keep, "snapshots": _kinds})
    return WatchSettings(
        CameraDefaults(query, checked_rate(max_fps), track=True, appearances=True),
        parse_cameras(listed, folder),
        {name: (key, node) for name, key, node in yaml_nodes.entries(listed)},
        _receivers(notify, folder),
        rest.get("keep", Keep()),
        rest.get("snapshots", ALERTS),
    )


def _keep(node: Node) -> Keep:
    if not isinstance(node, MappingNode):
        raise InvalidInputError("write it as {days: 30, gigabytes: 20}")
    nodes = yaml_nodes.settings_of("keep", node, "", Keep._fields)
    return Keep(**yaml_nodes.read_settings(nodes, dict.fromkeys(Keep._fields, _positive)))


def _positive(node: Node) -> float:
    if not 0 < (number := read_number(node)) < math.inf:
        raise InvalidInputError("it must be above 0")
    return number


def _kinds(node: Node) -> frozenset[str]:
    words = map(read_text, node.value) if isinstance(node, SequenceNode) else read_text(node).split(",")
    kinds = frozenset(word.strip().lower() for word in words)
    if unknown := kinds - {*EVENT_KINDS}:
        raise InvalidInputError(f"the events are {', '.join(EVENT_KINDS)}, and not {min(unknown)!r:.40}")
    return kinds


def _prefix(node: Node) -> str:
    if not re.fullmatch(r"[^$+#\0-\x1f][^+#\0-\x1f]{0,200}", prefix := read_text(node).strip("/")):
        raise InvalidInputError("it must be the start of a topic, with no + or #")
    return prefix


def _receivers(notify: Node, folder: Path) -> dict[str, Receiver]:
    example = 'as in home: {mqtt: "mqtt://broker"} or ops: {webhook: "https://example.com/hook"}'
    readers: dict[str, Any] = {
        "events": _kinds,
        "ca": lambda node: checked_ca(yaml_nodes.read_path(node, folder)),
    }
    broker_readers = readers | {"prefix": _prefix, "home_assistant": read_switch}
    receivers: dict[str, Receiver] = {}
    for name, key, node in yaml_nodes.entries(notify, f"each receiver needs a name, {example}"):
        kinds = [
            word
            for word, _, _ in yaml_nodes.entries(node, f"{name} is written {example}")
            if word in _SCHEMES
        ]
        if len(kinds) != 1:
            raise wrong(key, f"{name} needs either mqtt or webhook, {example}")
        own = broker_readers if (kind := kinds[0]) == "mqtt" else readers
        nodes = yaml_nodes.settings_of(name, node, "", (kind, *own))
        with located(address := nodes.pop(kind, node), name):
            url = _address(address, _SCHEMES[kind])
        receivers[name] = Receiver(url, **yaml_nodes.read_settings(nodes, own))
    return receivers


def _address(node: Node, schemes: tuple[str, str]) -> str:
    text = expand_variables(node.value.strip()) if isinstance(node, ScalarNode) else ""
    try:
        parts = urlsplit(url := with_escaped_login(text))
        if parts.scheme in schemes and parts.hostname and parts.port != 0 and parts.hostname.encode("idna"):
            return url
    except ValueError:
        pass
    raise InvalidInputError(
        f"its address must be {schemes[0]}://HOST or {schemes[1]}://HOST, with any login and port"
    )
