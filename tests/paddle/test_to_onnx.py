"""Paddle folders. A shell script stands in for paddle2onnx, which needs an environment of its own."""

import pytest

from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.sources.paddle import convert_folder, is_inference_folder

# Joins the program and the weights that it was pointed at, and counts its runs.
CONVERTS = """
for word; do case $word in --*=*) name=${word%%=*}; export "${name#--}=${word#*=}";; esac; done
case "$*" in *"--optimize_tool None"*) ;; *) echo "Error: this would install packages"; exit 1;; esac
cat "$model_dir/$model_filename" "$model_dir/$params_filename" > "$save_file"
echo run >> "$0.runs"
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BOXWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    folder = tmp_path / "my 模型 $(x)"
    folder.mkdir()
    (folder / "model.json").write_text("program ")
    (folder / "model.pdiparams").write_text("weights")
    return folder


@pytest.fixture
def converter(tmp_path, monkeypatch):
    def install(script):
        path = tmp_path / "paddle2onnx"
        path.write_text(f"#!/bin/sh\n{script}")
        path.chmod(0o755)
        monkeypatch.setenv("BOXWRIGHT_PADDLE2ONNX", str(path))
        return path

    return install


@pytest.mark.parametrize("program", ["model.json", "model.pdmodel"])
def test_a_folder_is_converted_once_until_its_weights_change(folder, converter, program):
    runs = converter(CONVERTS).with_suffix(".runs")
    (folder / "model.json").rename(folder / program)
    assert is_inference_folder(folder) and not is_inference_folder(folder.parent)
    assert [convert_folder(folder).read_text() for _ in range(2)] == ["program weights"] * 2
    assert runs.read_text().split() == ["run"]
    (folder / "model.pdiparams").write_text("retrained")
    assert convert_folder(folder).read_text() == "program retrained"
    assert {path.name for path in folder.iterdir()} == {program, "model.pdiparams"}


@pytest.mark.parametrize(("named", "cause"), [("", "not on PATH"), ("/no/such", "'/no/such', which is not")])
def test_a_missing_converter_is_named_with_its_install_command(folder, monkeypatch, named, cause):
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setenv("BOXWRIGHT_PADDLE2ONNX", named)
    with pytest.raises(BoxwrightError, match=f"{cause}.*pip install 'paddle2onnx"):
        convert_folder(folder)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (
            r"printf '\033[0;31m[ERROR] no such operator\033[0m\nNameError: later\n'; exit 1",
            r": \[ERROR\] no such operator$",
        ),
        ("echo '(Unimplemented) the 0th elementwise MUST be ir::FloatAttribute'; exit 1", "paddlepaddle<3.3"),
        ("exit 0", "it printed nothing"),
        (f"{CONVERTS}\necho killed; exit 9", "killed"),
    ],
)
def test_a_failed_conversion_gives_its_cause_and_caches_nothing(folder, converter, tmp_path, script, cause):
    converter(script)
    with pytest.raises(BoxwrightError, match=cause):
        convert_folder(folder)
    assert not list((tmp_path / "cache").rglob("*.onnx"))


@pytest.mark.parametrize(
    ("lost", "cause"), [("model.json", "no model.json or model.pdmodel"), ("model.pdiparams", "has 0")]
)
def test_an_incomplete_folder_is_refused(folder, lost, cause):
    (folder / lost).unlink()
    with pytest.raises(BoxwrightError, match=cause):
        convert_folder(folder)
