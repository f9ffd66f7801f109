"""What a repository holds. Nothing here writes, so a read-only repository will do.

NAME/config.pbtxt    names the current version
NAME/N/              every version: its manifest and graphs
NAME_vN_STAGE/       the current version's ensemble steps. A plain Triton would load earlier ones too
_NAME_vN_video/      the current version's video model
"""

import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import onnx
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as schema

from boxwright.manifest import MANIFEST_FILE, Graph, Manifest, Plan, read_manifest
from boxwright_client import contract
from boxwright_client.errors import BoxwrightError
from boxwright_tools.repository.configs import ModelConfig
from boxwright_tools.repository.names import CONFIG_FILE, FALLBACK_COMMENT, check_name, step_owner, video_name
from boxwright_tools.repository.prepared_model import Prepared


def list_servable(repo: Path) -> list[str]:
    """Every model that clients may call, those written for other Triton backends included."""
    return [name for name in _list_folders(repo) if not _why_stray(repo / name)]


def list_strays(repo: Path) -> dict[str, str]:
    """The folders that Triton would take for models and fail on, each with the reason."""
    return {name: reason for name in _list_folders(repo) if (reason := _why_stray(repo / name))}


def list_models(repo: Path) -> list[str]:
    """The models that Boxwright built."""
    return [name for name in list_servable(repo) if list_versions(repo, name)]


def list_versions(repo: Path, name: str) -> list[int]:
    folders = (path.parent.name for path in (repo / name).glob(f"*/{MANIFEST_FILE}"))
    return sorted(int(folder) for folder in folders if folder.isdecimal())


def require_model(repo: Path, name: str) -> None:
    check_name(name)
    if not list_versions(repo, name):
        models = ", ".join(list_models(repo)) or "none"
        raise BoxwrightError(f"{repo} has no model {name!r}; it has: {models}")


def read_config(folder: Path) -> ModelConfig:
    path = folder / CONFIG_FILE
    try:
        # The server may be newer than the client library that the schema comes from.
        return text_format.Parse(path.read_text("utf-8"), schema.ModelConfig(), allow_unknown_field=True)
    except (OSError, UnicodeDecodeError, text_format.ParseError) as error:
        raise BoxwrightError(f"cannot read {path}: {error}") from error


def video_models(repo: Path, name: str) -> list[str]:
    """The current version's video model, if it was built with one. Triton must be told to load it too."""
    with suppress(BoxwrightError):
        config = read_config(repo / name)
        if contract.VIDEO_MODEL_PARAMETER in config.parameters:
            names = (video_name(name, version) for version in config.version_policy.specific.versions)
            return [each for each in names if (repo / each / CONFIG_FILE).exists()]
    return []


def is_native(folder: Path) -> bool:
    """Whether it is for Triton's own TensorRT backend. A config that cannot be read is not."""
    with suppress(BoxwrightError):
        config = read_config(folder)
        return bool(config.platform == "tensorrt_plan" or config.backend == "tensorrt")
    return False


def current_version(repo: Path, name: str) -> int:
    require_model(repo, name)
    named: list[int] = read_config(repo / name).version_policy.specific.versions
    return max(named or list_versions(repo, name))


def earlier_versions(repo: Path, name: str) -> list[int]:
    """The versions to try if the current one does not load, latest first. Empty for a damaged config."""
    try:
        current, versions = current_version(repo, name), list_versions(repo, name)
        text = (repo / name / CONFIG_FILE).read_text("utf-8")
    except (BoxwrightError, OSError):
        return []
    listed = re.search(rf"^{FALLBACK_COMMENT}([ 0-9]*)$", text, re.MULTILINE)
    earlier = map(int, listed[1].split()) if listed else range(current - 1, 0, -1)
    return [version for version in earlier if version in versions]


def current_folder(repo: Path, name: str) -> Path:
    """The folder with the current version's manifest and graphs."""
    return repo / name / str(current_version(repo, name))


def current_manifests(repo: Path) -> dict[str, Manifest]:
    return {name: read_manifest(current_folder(repo, name)) for name in list_models(repo)}


def readable_manifests(repo: Path) -> dict[str, Manifest]:
    """As `current_manifests`, without the models that are damaged."""
    manifests = {}
    for name in list_models(repo):
        with suppress(BoxwrightError):
            manifests[name] = read_manifest(current_folder(repo, name))
    return manifests


def open_model(repo: Path, name: str) -> Prepared:
    """The current version, ready to be changed and published again."""
    folder = current_folder(repo, name)
    manifest = read_manifest(folder)
    return Prepared(
        manifest,
        graphs={
            step.file: onnx.load(folder / step.file) for step in manifest.steps if isinstance(step, Graph)
        },
        plans={step.file: folder / step.file for step in manifest.steps if isinstance(step, Plan)},
        constants={file: onnx.load(folder / file) for file in manifest.shape_files},
        files={file: (folder / file).read_bytes() for file in manifest.text_files},
    )


def _list_folders(repo: Path) -> list[str]:
    if not repo.is_dir():
        raise BoxwrightError(f"there is no model repository at {repo}: run `boxwright build`, or give --repo")
    names = sorted(path.name for path in repo.iterdir() if path.is_dir())
    return [name for name in names if name != "lost+found" and name[0] != "." and not step_owner(name)]


def _why_stray(folder: Path) -> str | None:
    """Why the folder is not a model. None for a model, even a damaged one or one that needs no config."""
    try:
        status = (folder / CONFIG_FILE).stat()
    except OSError:
        files = (path for pattern in ("model.*", MANIFEST_FILE) for path in folder.glob(f"*/{pattern}"))
        return None if any(path.parent.name.isdecimal() for path in files) else f"it has no {CONFIG_FILE}"
    named = _name_in_config(folder, status.st_ino, status.st_mtime_ns, status.st_size)
    return f"its {CONFIG_FILE} is for a model named {named!r}" if named not in ("", folder.name) else None


@lru_cache(maxsize=1024)
def _name_in_config(folder: Path, *file_stamp: int) -> str:
    """Cached, since `serve` asks several times a second. `file_stamp` changes when the config does."""
    with suppress(BoxwrightError):
        return str(read_config(folder).name)
    return ""
