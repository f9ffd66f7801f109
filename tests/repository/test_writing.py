import multiprocessing
import os
import resource
import shutil
import signal
import sys
from itertools import count

import pytest

from boxwright.manifest import read_manifest
from boxwright_client.errors import BoxwrightError
from boxwright_tools.repository import current_folder, current_version, list_models, open_model, publish
from boxwright_tools.repository.changes import remove_version, use_version
from boxwright_tools.repository.contents import list_versions, read_config
from tests.support.graphs import blob_detector
from tests.support.server import with_serving

ENSEMBLE = blob_detector()
FUSED = with_serving(ENSEMBLE, layout="fused")
FORKING = multiprocessing.get_context("fork")


def contents(repo):
    return {path.relative_to(repo): path.is_file() and path.read_bytes() for path in repo.rglob("*")}


def assert_loadable(repo):
    """Plain Triton loads every top-level folder, so each must be a whole model."""
    for folder in filter(lambda path: path.is_dir(), repo.iterdir()):
        config = read_config(folder)
        assert config.name == folder.name
        (version,) = config.version_policy.specific.versions or [1]
        read_manifest(folder / str(version))
        assert all((repo / step.model_name).is_dir() for step in config.ensemble_scheduling.step)
    assert all(open_model(repo, name).graphs for name in list_models(repo))


def in_child(action):
    child = FORKING.Process(target=action)
    child.start()
    child.join()
    return child.exitcode


def test_building_again_adds_a_version_and_keeps_only_its_steps(tmp_path):
    assert [publish(tmp_path, "m", model) for model in (ENSEMBLE, FUSED, ENSEMBLE)] == [1, 2, 3]
    steps = {"m_v3_preprocess", "m_v3_engine", "m_v3_postprocess"}
    assert {path.name for path in tmp_path.iterdir() if path.is_dir()} == {"m", "_m_v3_video", *steps}
    assert list_models(tmp_path) == ["m"]
    assert open_model(tmp_path, "m") == ENSEMBLE
    assert_loadable(tmp_path)


def test_going_back_restores_the_old_configs(tmp_path):
    publish(tmp_path, "m", ENSEMBLE)
    first = contents(tmp_path)
    publish(tmp_path, "m", FUSED)
    use_version(tmp_path, "m", 1)
    assert first.items() <= contents(tmp_path).items()
    assert current_folder(tmp_path, "m") == tmp_path / "m" / "1"


def test_a_removed_number_is_never_used_again_and_the_current_version_stays(tmp_path):
    for _ in range(2):
        publish(tmp_path, "m", FUSED)
    with pytest.raises(BoxwrightError, match="is the current one"):
        remove_version(tmp_path, "m", 2)
    use_version(tmp_path, "m", 1)
    remove_version(tmp_path, "m", 2)
    with pytest.raises(BoxwrightError, match="no version 2; it has: 1"):
        use_version(tmp_path, "m", 2)
    assert publish(tmp_path, "m", FUSED) == 3


@pytest.mark.parametrize("name", ["m", "new"])
def test_a_kill_at_any_rename_leaves_a_loadable_repository(tmp_path, name):
    publish(tmp_path / "original", "m", ENSEMBLE)
    for fatal in count():
        repo = shutil.copytree(tmp_path / "original", tmp_path / str(fatal))

        def build(repo=repo, fatal=fatal):
            renames = count()

            def die(event, _):
                if event == "os.rename" and next(renames) == fatal:
                    os.kill(os.getpid(), signal.SIGKILL)

            sys.addaudithook(die)
            publish(repo, name, ENSEMBLE)

        if in_child(build) == 0:
            break
        assert_loadable(repo)
        assert publish(repo, name, FUSED) == current_version(repo, name)
        assert_loadable(repo)
        assert not list(repo.rglob(".staging"))
    assert fatal >= 4


def test_a_full_disk_changes_nothing(tmp_path):
    publish(tmp_path, "m", ENSEMBLE)
    before = contents(tmp_path)

    def build():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
        with pytest.raises(BoxwrightError, match="cannot write 'm'"):
            publish(tmp_path, "m", ENSEMBLE)

    assert in_child(build) == 0
    assert contents(tmp_path) == before


def test_builds_at_once_each_get_a_version(tmp_path):
    builds = [FORKING.Process(target=publish, args=(tmp_path, "m", model)) for model in (ENSEMBLE, FUSED) * 2]
    for build in builds:
        build.start()
    for build in builds:
        build.join()
    assert list_versions(tmp_path, "m") == [1, 2, 3, 4]
    assert current_version(tmp_path, "m") == 4
    assert_loadable(tmp_path)


@pytest.mark.parametrize(
    "name", ["", "..", "../out", "a/b", ".hidden", "-x", 'a"b', "a\n", "m_v1_engine", "x" * 129]
)
def test_a_name_that_could_escape_or_clash_is_refused(tmp_path, name):
    with pytest.raises(BoxwrightError, match="cannot name a model"):
        publish(tmp_path / "repo", name, FUSED)
    assert not list(tmp_path.iterdir())


def test_another_tools_model_is_not_overwritten(tmp_path):
    (tmp_path / "m" / "1").mkdir(parents=True)
    (tmp_path / "m" / "config.pbtxt").write_text('backend: "onnxruntime"')
    with pytest.raises(BoxwrightError, match="did not build"):
        publish(tmp_path, "m", FUSED)
    assert read_config(tmp_path / "m").backend == "onnxruntime"
