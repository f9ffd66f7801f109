import zipfile

import pytest


@pytest.mark.parametrize("command", ["build", "inspect"])
@pytest.mark.parametrize(
    ("module", "export"),
    [
        ("ultralytics.nn.tasks", "yolo export model='my best.pt' format=onnx dynamic=True"),
        ("models.yolo", "python export.py --weights '{folder}/my best.pt' --include onnx"),
    ],
)
def test_a_yolo_checkpoint_gets_the_commands_to_run(module, export, command, boxwright, tmp_path):
    with zipfile.ZipFile(tmp_path / "my best.pt", "w") as archive:
        archive.writestr("best/data.pkl", f"\x80\x02c{module}\nDetectionModel\n.".encode("latin-1"))

    status, _, err = boxwright(command, "my best.pt")

    assert status == 1
    assert err.splitlines()[-2:] == [export.format(folder=tmp_path), "boxwright build 'my best.onnx'"]
