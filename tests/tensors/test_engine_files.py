"""All that can be learnt from an engine file with no GPU."""

import ast

import pytest

from boxwright.cuda import engines
from boxwright.cuda.engines import tensorrt_api
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.source_options import SourceOptions
from boxwright_tools.building.tensors import describe_engine, is_engine, prepare_tensors
from boxwright_tools.building.tensors.engine_file import read_engine_file
from boxwright_tools.datasets.label_files import embedded_labels
from tests.tensors.models import HEADER, NAMES, end_to_end, from_version, with_header


def test_a_header_before_the_plan_is_stripped_and_its_names_are_kept(engine_file, plan):
    file = read_engine_file(engine_file)
    assert file.plan.read_bytes() == plan
    assert embedded_labels(file.metadata) == NAMES
    assert file.metadata["task"] == "detect"
    assert all(ast.literal_eval(file.metadata[key]) == HEADER[key] for key in HEADER.keys() - {"task"})


def test_a_bare_plan_is_known_by_its_content_and_tells_its_version(plan, tmp_path):
    path = tmp_path / "model.bin"
    path.write_bytes(plan)
    file = read_engine_file(path)
    assert is_engine(path)
    assert (file.plan.read_bytes(), file.metadata) == (plan, {})
    assert file.tensorrt_version.split(".")[:3] == tensorrt_api.load_tensorrt().__version__.split(".")[:3]


@pytest.mark.parametrize(
    "content", [b"", b"ftrt", b"\xff" * 64, with_header(b""), end_to_end().SerializeToString()], ids=len
)
def test_other_files_are_not_engines_whatever_their_name(content, tmp_path):
    path = tmp_path / "model.engine"
    path.write_bytes(content)
    assert not is_engine(path)
    with pytest.raises(BoxwrightError, match="not a TensorRT engine"):
        read_engine_file(path)


@pytest.mark.parametrize("header", [b"[1, 2]", b'{"cut":', b"\xff\xfe\xfd"])
def test_a_damaged_header_is_refused(header, plan, tmp_path):
    path = tmp_path / "model.engine"
    path.write_bytes(len(header).to_bytes(4, "little") + header + plan)
    with pytest.raises(BoxwrightError, match="header before the plan"):
        read_engine_file(path)


def test_an_engine_from_another_machine_is_refused_with_both_versions(plan, tmp_path):
    path = tmp_path / "old.engine"
    path.write_bytes(with_header(from_version(plan, (8, 6, 1, 6))))
    with pytest.raises(BoxwrightError) as refusal:
        engines.load_engine(read_engine_file(path).plan)
    assert all(part in str(refusal.value) for part in ("old.engine", "8.6.1.6", tensorrt_api.version()))


def test_with_no_gpu_building_says_so_and_inspecting_shows_the_rest(engine_file, no_gpu):
    with pytest.raises(BoxwrightError, match=r"needs a GPU to read the tensors of colours\.engine"):
        prepare_tensors(engine_file, SourceOptions(tensors=True))
    description = "\n".join(describe_engine(engine_file))
    assert all(part in description for part in ("built by TensorRT version", NAMES[1], "needs a GPU"))
