"""Changes to a repository. Each is prepared out of sight, and takes effect by one rename."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from boxwright.manifest import MANIFEST_FILE, Manifest, read_manifest
from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log, naming_failures
from boxwright_tools.repository import configs, contents
from boxwright_tools.repository.claims import wait_until_unclaimed
from boxwright_tools.repository.names import (
    CONFIG_FILE,
    EARLIER_COMMENT,
    STEP_VERSION,
    check_name,
    step_owner,
)
from boxwright_tools.repository.prepared_model import Prepared

_LOCK_FILE = ".lock"
_STAGING = ".staging"
_UNLOAD_TIMEOUT_S = 60


def publish(repo: Path, name: str, prepared: Prepared) -> int:
    """Add a version of the model, make it the current one, and return its number."""
    check_name(name)
    repo.mkdir(parents=True, exist_ok=True)
    with _changing(repo, name) as staging:
        version = _next_version(repo, name)
        folder = staging / name / str(version)
        folder.mkdir(parents=True)
        prepared.save(folder)
        steps = _stage_configs(repo, staging, name, version, folder)
        if version > 1:
            folder.rename(repo / name / folder.name)
        _switch(repo, name, staging, steps)
    return version


def use_version(repo: Path, name: str, version: int) -> None:
    """Make an existing version the current one."""
    contents.require_model(repo, name)
    with _changing(repo, name) as staging:
        steps = _stage_configs(repo, staging, name, version, _version_folder(repo, name, version))
        _switch(repo, name, staging, steps)


def remove_version(repo: Path, name: str, version: int) -> None:
    contents.require_model(repo, name)
    with _changing(repo, name) as staging:
        folder = _version_folder(repo, name, version)
        if version == contents.current_version(repo, name):
            raise BoxwrightError(f"version {version} of {name!r} is the current one: move to another first")
        # The empty folder stays, so that its number never comes to mean another model.
        for path in [folder / MANIFEST_FILE, *(p for p in folder.iterdir() if p.name != MANIFEST_FILE)]:
            path.rename(staging / path.name)


def remove_model(repo: Path, name: str) -> None:
    """Returns once a running `serve` has unloaded it. Steps that a deleted folder left behind go too."""
    check_name(name)
    folder = repo / name
    if not (contents.is_native(folder) or _parts(repo, name)):
        contents.require_model(repo, name)
    with _changing(repo, name, stays=False) as staging:
        # Of a linked folder only the link goes.
        moved = folder.resolve() if folder.is_symlink() else staging / name
        # The model goes first, since Triton would not start with an ensemble that lacks a step.
        if contents.list_versions(repo, name) or contents.is_native(folder):
            folder.rename(staging / name)
        for path in _parts(repo, name):
            path.rename(staging / path.name)
        _flush(repo)
        if not wait_until_unclaimed(moved, _UNLOAD_TIMEOUT_S):
            log.print(f"warning: a server still has {name} loaded after {_UNLOAD_TIMEOUT_S} s; see its log")


def link_steps(repo: Path, name: str, version: int, second_repo: Path) -> None:
    """Put a version's steps in another repository, so that Triton can load it with no change to `repo`."""
    source = (repo / name / str(version)).resolve()
    with naming_failures(second_repo):
        for step in _parts(second_repo, name):
            shutil.rmtree(step)
        _write_steps(second_repo, name, version, source, os.symlink)
    unlink_repeated_steps(repo, name, second_repo)


def unlink_repeated_steps(repo: Path, name: str, second_repo: Path) -> None:
    """Triton refuses a model that both repositories have."""
    for step in _parts(second_repo, name):
        if (repo / step.name).exists():
            shutil.rmtree(step)


def _parts(repo: Path, name: str) -> list[Path]:
    """The other Triton models that were written for this one."""
    return [path for path in repo.glob("*") if step_owner(path.name) == name]


@contextmanager
def _changing(repo: Path, name: str, *, stays: bool = True) -> Iterator[Path]:
    """Take the repository's lock, and give an empty folder on its file system: in the model, if it stays."""
    try:
        with FileLock(repo / _LOCK_FILE):
            # Triton takes every top-level folder for a model, hidden or not, and will not start beside one
            # that a killed build left. It ignores a stray folder inside a model.
            models = contents.list_models(repo)
            homes = [repo / model for model in sorted(models, key=lambda model: model != name)] + [repo]
            for home in homes:
                shutil.rmtree(home / _STAGING, ignore_errors=True)
            staging = next(home for home in homes if stays or home != repo / name) / _STAGING
            staging.mkdir()
            try:
                yield staging
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise BoxwrightError(f"cannot write {name!r} into {repo}: {error.strerror or error}") from error


def _next_version(repo: Path, name: str) -> int:
    entries = [path.name for path in (repo / name).glob("*")]
    if entries and not contents.list_versions(repo, name):
        raise BoxwrightError(
            f"{repo / name} holds something that Boxwright did not build: choose another name"
        )
    return 1 + max((int(entry) for entry in entries if entry.isdecimal()), default=0)


def _version_folder(repo: Path, name: str, version: int) -> Path:
    versions = contents.list_versions(repo, name)
    if version not in versions:
        raise BoxwrightError(f"{name!r} has no version {version}; it has: {', '.join(map(str, versions))}")
    return repo / name / str(version)


def _stage_configs(repo: Path, staging: Path, name: str, version: int, source: Path) -> list[str]:
    """Write the model's config and its steps' folders, flush all that is staged, and name the steps."""
    config = configs.render(configs.model_config(name, version, read_manifest(source)))
    (staging / name).mkdir(exist_ok=True)
    (staging / name / CONFIG_FILE).write_bytes(config + _earlier_comment(repo, name, version))
    steps = _write_steps(staging, name, version, source, _link_or_copy)
    for path in staging.rglob("*"):
        _flush(path)
    return steps


def _earlier_comment(repo: Path, name: str, version: int) -> bytes:
    """Keeps `serve` from falling back on a version that the user has gone back from."""
    with suppress(BoxwrightError):  # a new model, or a damaged config
        were_current = [contents.current_version(repo, name), *contents.earlier_versions(repo, name)]
        earlier = [each for each in were_current if each < version]
        if earlier != [each for each in reversed(contents.list_versions(repo, name)) if each < version]:
            return " ".join([EARLIER_COMMENT, *map(str, earlier)]).encode() + b"\n"
    return b""


def _write_steps(
    target: Path, name: str, version: int, source: Path, link: Callable[[Path, Path], None]
) -> list[str]:
    manifest = read_manifest(source)
    steps = configs.step_configs(name, version, manifest) | configs.video_configs(name, version, manifest)
    for stage, config in steps.items():
        folder = target / config.name / str(STEP_VERSION)
        folder.mkdir(parents=True)
        (folder.parent / CONFIG_FILE).write_bytes(configs.render(config))
        for file in {MANIFEST_FILE, *(_network_files(manifest) if stage == "engine" else ())}:
            link(source / file, folder / file)
    return [config.name for config in steps.values()]


def _switch(repo: Path, name: str, staging: Path, steps: list[str]) -> None:
    for step in steps:
        if (repo / step).exists():
            (repo / step).rename(staging / f"{step}.old")
        (staging / step).rename(repo / step)
    _flush(repo)
    if contents.list_versions(repo, name):
        (staging / name / CONFIG_FILE).replace(repo / name / CONFIG_FILE)
    else:
        (staging / name).rename(repo / name)
    _flush(repo / name)
    for path in _parts(repo, name):
        if path.name not in steps:
            path.rename(staging / path.name)
    _flush(repo)


def _network_files(manifest: Manifest) -> list[str]:
    return [step.file for step in manifest.steps if hasattr(step, "file")]


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # FAT and many network mounts have no hard links
        shutil.copyfile(source, target)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
