import shutil

import onnx
import pytest

from boxwright_tools import repository
from boxwright_tools.building import BuildOptions
from boxwright_tools.building.source_options import SourceOptions
from boxwright_tools.private.cached_build import cached_repository
from tests.support.task_exports import classifier_export


@pytest.fixture
def is_built(capsys):
    """Whether asking for a model builds it."""

    def ask(source, options=None):
        ask.repo = cached_repository(str(source), options, None)
        return "into the cache" in capsys.readouterr().err

    return ask


def test_a_model_is_built_again_only_if_what_it_is_made_from_changes(is_built, tmp_path):
    model, labels = tmp_path / "模型.onnx", tmp_path / "labels.txt"
    onnx.save(classifier_export(), model, save_as_external_data=True, location="weights", size_threshold=0)
    assert [is_built(model), is_built(model), is_built(model, BuildOptions())] == [True, False, False]
    assert repository.list_models(is_built.repo) == ["model"]

    with (tmp_path / "weights").open("ab") as weights:
        weights.write(b"\0")
    assert is_built(model)

    named = BuildOptions(source=SourceOptions(labels=str(labels)))
    for names in ("a\nb\nc\n", "a\nb\nd\n"):
        labels.write_text(names)
        assert [is_built(model, named), is_built(model, named)] == [True, False]

    shutil.rmtree(is_built.repo / "model" / "1")
    assert is_built(model, named)
    assert repository.current_version(is_built.repo, "model") == 1
