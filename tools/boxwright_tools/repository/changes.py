"""Changes to a repository. Each is prepared in a hidden staging folder, and takes effect by one rename."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from boxwright.atomic_files import flush_to_disk
from boxwright.manifest import MANIFEST_FILE, Manifest, read_manifest
from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log, naming_failures
from boxwright_tools.repository import configs, contents
from boxwright_tools.repository.claims import wait_until_unclaimed
from boxwright_tools.repository.names import (
    CONFIG_FILE,
    FALLBACK_COMMENT,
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
    with _locked_staging(repo, name) as staging:
        version = _next_version(repo, name)
        folder = staging / name / str(version)
        folder.mkdir(parents=True)
        prepared.save(folder)
        steps = _stage_configs(repo, staging, name, version, folder)
        if version > 1:
            folder.rename(repo / name / folder.name)
        _make_current(repo, name, staging, steps)
    return version


def use_version(repo: Path, name: str, version: int) -> None:
    """Make an existing version the current one."""
    contents.require_model(repo, name)
    with _locked_staging(repo, name) as staging:
        steps = _stage_configs(repo, staging, name, version, _version_folder(repo, name, version))
        _make_current(repo, name, staging, steps)


def remove_version(repo: Path, name: str, version: int) -> None:
    contents.require_model(repo, name)
    with _locked_staging(repo, name) as staging:
        folder = _version_folder(repo, name, version)
        if version == contents.current_version(repo, name):
            raise BoxwrightError(f"version {version} of {name!r} is the current one: move to another first")
        # The empty folder stays, so that no later build reuses its version number.
        for path in [folder / MANIFEST_FILE, *(p for p in folder.iterdir() if p.name != MANIFEST_FILE)]:
            path.rename(staging / path.name)


def remove_model(repo: Path, name: str) -> None:
    """Deletes every version, and returns once a running `serve` has unloaded the model.

    If the model's folder was deleted by hand, this removes the step models that were left behind.
    """
    check_name(name)
    folder = repo / name
    if not (contents.is_native(folder) or _step_folders(repo, name)):
        contents.require_model(repo, name)
    with _locked_staging(repo, name, removes_model=True) as staging:
        # If the model's folder is a symbolic link, only the link is removed, and its target stays.
        claimed_folder = folder.resolve() if folder.is_symlink() else staging / name
        # The model goes first, since Triton would not start with an ensemble that lacks a step.
        if contents.list_versions(repo, name) or contents.is_native(folder):
            folder.rename(staging / name)
        for path in _step_folders(repo, name):
            path.rename(staging / path.name)
        flush_to_disk(repo)
        if not wait_until_unclaimed(claimed_folder, _UNLOAD_TIMEOUT_S):
            log.print(f"warning: a server still has {name} loaded after {_UNLOAD_TIMEOUT_S} s; see its log")


def link_steps(repo: Path, name: str, version: int, second_repo: Path) -> None:
    """Writes a version's step models into `second_repo`, with links to their files.

    `serve` can then fall back on an earlier version, whose steps `repo` lacks, without writing to `repo`.
    """
    source = (repo / name / str(version)).resolve()
    with naming_failures(second_repo):
        for step in _step_folders(second_repo, name):
            shutil.rmtree(step)
        _write_steps(second_repo, name, version, source, os.symlink)
    unlink_repeated_steps(repo, name, second_repo)


def unlink_repeated_steps(repo: Path, name: str, second_repo: Path) -> None:
    """Removes from `second_repo` the steps that `repo` also has. Triton refuses a model that is in both."""
    for step in _step_folders(second_repo, name):
        if (repo / step.name).exists():
            shutil.rmtree(step)


def _step_folders(repo: Path, name: str) -> list[Path]:
    """The folders of the model's ensemble steps and video model."""
    return [path for path in repo.glob("*") if step_owner(path.name) == name]


@contextmanager
def _locked_staging(repo: Path, name: str, *, removes_model: bool = False) -> Iterator[Path]:
    """Locks the repository, and gives an empty staging folder from which files can be renamed into it.

    That is inside the model's own folder if there is one, unless the change removes the model.
    """
    try:
        with FileLock(repo / _LOCK_FILE):
            # A killed build leaves its staging folder behind. At the top level, that would keep Triton from
            # starting, even though it is hidden. Inside a model, Triton ignores it.
            models = contents.list_models(repo)
            parents = [repo / model for model in sorted(models, key=lambda model: model != name)] + [repo]
            for parent in parents:
                shutil.rmtree(parent / _STAGING, ignore_errors=True)
            staging = (
                next(parent for parent in parents if not removes_model or parent != repo / name) / _STAGING
            )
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
    """Writes the model's config and step models into `staging`, and returns the steps' names."""
    config = configs.render(configs.model_config(name, version, read_manifest(source)))
    (staging / name).mkdir(exist_ok=True)
    (staging / name / CONFIG_FILE).write_bytes(config + _fallback_comment(repo, name, version))
    steps = _write_steps(staging, name, version, source, _link_or_copy)
    for path in staging.rglob("*"):
        flush_to_disk(path)
    return steps


def _fallback_comment(repo: Path, name: str, version: int) -> bytes:
    """The config's line that lists the versions to fall back on. Empty if all the lower versions will do.

    After `versions --use 1` and a new build, version 3 must fall back on 1, and not on the rejected 2.
    """
    with suppress(BoxwrightError):  # a new model, or a damaged config
        were_current = [contents.current_version(repo, name), *contents.earlier_versions(repo, name)]
        earlier = [each for each in were_current if each < version]
        if earlier != [each for each in reversed(contents.list_versions(repo, name)) if each < version]:
            return " ".join([FALLBACK_COMMENT, *map(str, earlier)]).encode() + b"\n"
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


def _make_current(repo: Path, name: str, staging: Path, steps: list[str]) -> None:
    """Moves in the new steps, then the config that names them, and only then moves out the old steps."""
    for step in steps:
        if (repo / step).exists():
            (repo / step).rename(staging / f"{step}.old")
        (staging / step).rename(repo / step)
    flush_to_disk(repo)
    if contents.list_versions(repo, name):
        (staging / name / CONFIG_FILE).replace(repo / name / CONFIG_FILE)
    else:
        (staging / name).rename(repo / name)
    flush_to_disk(repo / name)
    for path in _step_folders(repo, name):
        if path.name not in steps:
            path.rename(staging / path.name)
    flush_to_disk(repo)


def _network_files(manifest: Manifest) -> list[str]:
    graphs = [step.file for step in manifest.steps if hasattr(step, "file")]
    return graphs + manifest.shape_files + manifest.text_files


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # FAT and many network mounts have no hard links
        shutil.copyfile(source, target)
