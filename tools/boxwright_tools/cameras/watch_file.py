"""The YAML file while `watch` runs: the edits that people save to it, and those that come from the API."""

import stat
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from boxwright_client import BoxwrightError, InvalidInputError, ModelDescription, ModelNotFoundError
from boxwright_client.video.yaml_nodes import FollowedFile, decoded, wrong
from boxwright_tools.cameras.camera_json import settings_to_write, written_settings
from boxwright_tools.cameras.problems import say
from boxwright_tools.cameras.settings import WatchSettings, parse_settings
from boxwright_tools.cameras.yaml_edits import edited
from boxwright_tools.outputs import check_writable, write_whole

_NEW_FILE = """\
# Settings for `boxwright watch`. Changes apply when you save, and the page's changes are saved here.

# model: yolo
# classes: person,car=0.5
# notify:
#   home: {mqtt: "mqtt://user:${MQTT_PASSWORD}@broker", home_assistant: true}
#   ops: {webhook: "https://example.com/hook", events: [linger, offline]}

keep: {days: 30, gigabytes: 20}
cameras: {}
"""
_ANY_WRITER = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH

Served = Callable[[], Mapping[str, ModelDescription]]  # empty until the server has answered


class UneditableError(BoxwrightError):
    """The file cannot take an edit, however good."""


class NameTakenError(BoxwrightError):
    """A camera that was to be new is there already."""


class WatchFile:
    """Any thread may use it. `settings` is replaced whole, and only by settings that are good."""

    def __init__(self, path: Path, served: Served) -> None:
        if not path.exists() or (path.is_file() and not path.stat().st_size):
            write_whole(path, _NEW_FILE.encode())
            say(f"started {path}")
        self.path, self._served, self._lock = path, served, threading.Lock()
        self._file = FollowedFile(path, lambda document: parse_settings(document, path.parent))
        self.settings = self._file.value
        with self._file.naming_errors():
            self._check_models(self.settings, None)

    def take_saved_change(self) -> bool:
        """A bad edit raises, once."""
        with self._lock:
            if (settings := self._file.saved_change()) is None:
                return False
            with self._file.naming_errors():
                self._check_models(settings, self.settings)
            self.settings = settings
            return True

    def why_read_only(self) -> str | None:
        try:
            check_writable(self.path)
            if not self.path.stat().st_mode & _ANY_WRITER:  # which would not stop root
                return "it is marked read-only"
        except (BoxwrightError, OSError) as error:
            return str(error)
        return None

    def put(self, name: str, sent: object, must_be_new: bool = False) -> bool:
        """Returns whether the camera is new."""
        with self._lock:
            content, settings = self._read()
            old = _written(settings, name)
            if old and must_be_new:
                raise NameTakenError(f"there is a camera named {name} already")
            new = settings_to_write(name, sent, old)
            changed_content, changed = self._edit(content, settings, name, new)
            if served := self._served():
                try:
                    model = changed.plan(name, served).stream.query.model
                except ModelNotFoundError as error:
                    raise InvalidInputError(str(error)) from None
                # It is written down, so that the camera carries on when the server gains a second model.
                if not changed.defaults.model_of(changed.cameras[name]):
                    changed_content, changed = self._edit(content, settings, name, new | {"model": model})
            is_secret = new["url"] != old.get("url") and changed.cameras[name].source.has_password
            self._save(changed_content, changed, is_secret)
            return not old

    def delete(self, name: str) -> bool:
        """Returns whether there was such a camera."""
        with self._lock:
            content, settings = self._read()
            if name in settings.cameras:
                self._save(*self._edit(content, settings, name, None))
            return name in settings.cameras

    def _read(self) -> tuple[bytes, WatchSettings]:
        """Afresh, so that an edit which was saved a moment ago is not overwritten."""
        if reason := self.why_read_only():
            raise UneditableError(
                f"{self.path.name} is read-only, so change it where it comes from ({reason})"
            )
        try:
            content = self.path.read_bytes()
            settings = self._file.parse(content)
            with self._file.naming_errors():
                self._check_models(settings, self.settings)
        except (InvalidInputError, OSError) as error:
            raise UneditableError(f"mend the file first: {error}") from None
        return content, settings

    def _edit(
        self, content: bytes, settings: WatchSettings, name: str, new: dict[str, Any] | None
    ) -> tuple[bytes, WatchSettings]:
        before = {each: _written(settings, each) for each in settings.cameras}
        after = {each: value for each, value in (before | {name: new}).items() if value}
        text, encoding = decoded(content)
        content = edited(text, {"cameras": before}, {"cameras": after}).encode(encoding)
        try:
            changed = self._file.parse(content)
        except InvalidInputError as error:
            raise InvalidInputError(f"this would spoil the file: {error}") from None
        if {each: _written(changed, each) for each in changed.cameras} != after:
            raise UneditableError(
                f"{name} shares its settings through a YAML anchor, so edit {self.path.name} itself"
            )
        return content, changed

    def _save(self, content: bytes, settings: WatchSettings, is_secret: bool = False) -> None:
        if is_secret:
            with suppress(PermissionError):
                self.path.chmod(stat.S_IMODE(self.path.stat().st_mode) & ~stat.S_IRWXO)
        try:
            write_whole(self.path, content)
        except BoxwrightError as error:
            raise UneditableError(str(error)) from None
        self._file.note_written(content)
        self.settings = settings

    def _check_models(self, settings: WatchSettings, earlier: WatchSettings | None) -> None:
        """A missing model is refused only when an edit names it. At the start it may still be loading."""
        for name, camera in settings.cameras.items() if (served := self._served()) else ():
            is_same = earlier and (earlier.defaults, earlier.cameras.get(name)) == (settings.defaults, camera)
            try:
                if not is_same:
                    settings.plan(name, served)
            except (InvalidInputError, ModelNotFoundError) as error:
                if earlier or isinstance(error, InvalidInputError):
                    raise wrong(settings.camera_nodes[name][0], f"{name}: {error}") from None


def _written(settings: WatchSettings, name: str) -> dict[str, Any]:
    camera = settings.cameras.get(name)
    return written_settings(camera, settings.camera_nodes[name][1]) if camera else {}
