"""What models and their ensemble steps are called. A name is also a folder and part of a URL."""

import re

from boxwright.manifest import Stage
from boxwright_client.errors import BoxwrightError

CONFIG_FILE = "config.pbtxt"
# In a model's config, this comment lists the versions to fall back on. Without it, every lower one will do.
FALLBACK_COMMENT = "# Falls back on:"
# A step's own version never changes: the model's version is in the step's name.
STEP_VERSION = 1

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}")
_STEP = re.compile(r"(?P<owner>.+)_v[1-9][0-9]*_(preprocess|engine|postprocess|masks)")
_VIDEO = re.compile(r"_(?P<owner>.+)_v(?P<version>[1-9][0-9]*)_video")


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise BoxwrightError(
            f"{name!r:.140} cannot name a model: use up to 128 ASCII letters, digits, '_', '-' and '.', "
            "starting with a letter or digit"
        )
    if step_owner(name):
        raise BoxwrightError(f"{name!r} cannot name a model: names of that form are kept for ensemble steps")


def step_name(name: str, version: int, stage: Stage) -> str:
    return f"{name}_v{version}_{stage}"


def video_name(name: str, version: int) -> str:
    """The leading underscore keeps it from clashing with a user's model, whose name cannot have one."""
    return f"_{step_name(name, version, 'video')}"


def video_version(folder_name: str) -> int | None:
    """The version that a video model of this name belongs to. None for any other name."""
    match = _VIDEO.fullmatch(folder_name)
    return int(match["version"]) if match else None


def step_owner(folder_name: str) -> str | None:
    """The model that a step or video model of this name belongs to. None for any other name."""
    match = _STEP.fullmatch(folder_name) or _VIDEO.fullmatch(folder_name)
    return match["owner"] if match else None
