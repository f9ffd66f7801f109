from pathlib import Path

import pytest

from boxwright.cuda import probe
from boxwright.manifest import Recipe
from boxwright_client.errors import BoxwrightError
from boxwright_tools.repository import current_version, open_model
from tests.families import exports
from tests.families.exports import Network

REPO = Path("model_repository")


@pytest.fixture
def no_gpu(monkeypatch):
    def find_none():
        raise BoxwrightError("there is no driver")

    monkeypatch.setattr(probe, "find_gpus", find_none)


@pytest.fixture
def a_gpu(monkeypatch):
    pytest.importorskip("tensorrt_rtx", reason="only TensorRT-RTX works without a GPU")
    monkeypatch.setattr(probe, "find_gpus", lambda: [probe.Gpu(0, "Some GPU", (8, 9), 2**33)])


def unbuildable():
    """Runs in ONNX Runtime, but has an operator that TensorRT lacks."""
    net = Network()
    one = net.op("Det", net.op("Add", net.op("Mul", net.brightness, 0.0), 1.0))
    return net.finish(
        exports.ULTRALYTICS, output0=net.op("Mul", exports.columns(net), net.reshape(one, 0, 1, 1))
    )


@pytest.mark.parametrize("flags", [[], ["--tensors"]])
def test_a_mask_rule_is_refused_for_a_model_that_pastes_no_masks(boxwright, saved, flags):
    status, _, err = boxwright("build", saved(exports.yolov8()), "--mask-rule", "torchvision", *flags)
    assert status == 1
    assert "leave out --mask-rule" in err
    assert not REPO.exists()


def test_build_prints_what_it_inferred_and_ends_with_the_next_command(boxwright, saved, no_gpu):
    status, out, err = boxwright("build", saved(exports.yolov8(), "My model (2).ONNX"), "--repo", "my repo")

    assert status == 0
    assert all(fact in out for fact in ("yolov8", "64x96", "fit, bilinear", "3 (cat, dog, bird)", "fp32"))
    assert out.splitlines()[-1] == "boxwright serve --repo 'my repo'"
    assert "Chose the CPU and ONNX Runtime, because there is no driver" in err
    assert current_version(Path("my repo"), "My-model-2") == 1


def test_auto_takes_a_gpu_in_fp16(boxwright, saved, a_gpu):
    _, _, err = boxwright("build", saved(exports.yolov8()))

    manifest = open_model(REPO, "export").manifest
    assert (manifest.serving.device, manifest.precision) == ("gpu", "fp16")
    assert "Chose the GPU, because this machine has Some GPU" in err


@pytest.mark.parametrize(("flags", "layout"), [("--device gpu", "ensemble"), ("--target jetson", "fused")])
def test_a_gpu_build_needs_no_gpu_and_never_falls_back(flags, layout, boxwright, saved, no_gpu):
    _, _, err = boxwright("build", saved(exports.yolov8()), *flags.split())

    manifest = open_model(REPO, "export").manifest
    assert (manifest.serving.device, manifest.serving.layout, manifest.precision) == ("gpu", layout, "fp16")
    assert "this machine cannot serve on one" in err


def test_a_graph_that_tensorrt_lacks_falls_back_only_under_auto(boxwright, saved, a_gpu):
    source = saved(unbuildable())

    status, _, err = boxwright("build", source, "--device", "gpu")
    assert (status, REPO.exists()) == (1, False)
    assert "Det" in err.splitlines()[-1]

    status, _, err = boxwright("build", source)
    assert (status, open_model(REPO, "export").manifest.serving.device) == (0, "cpu")
    assert "Chose the CPU" in err and "Det" in err


def test_flags_override_the_recipe_and_the_serving_defaults(boxwright, saved):
    flags = """--device cpu --resize stretch --rounding down --interpolation bicubic --placement top_left
        --pad 0 --channel-order bgr --mean 1,2,3 --std 58 --max-batch 3 --instances 2 --instances engine=1
        --queue-delay-us 50 --max-queue 7 --max-image-pixels 1000000"""

    boxwright("build", saved(exports.yolov8()), *flags.split())

    manifest = open_model(REPO, "export").manifest
    assert manifest.detector.recipe == Recipe(
        height=64,
        width=96,
        resize="stretch",
        rounding="down",
        interpolation="bicubic",
        placement="top_left",
        pad=(0, 0, 0),
        channel_order="bgr",
        mean=(1, 2, 3),
        std=(58, 58, 58),
    )
    serving = manifest.serving
    assert serving.instances == {"preprocess": 2, "engine": 1, "postprocess": 2}
    assert (serving.max_batch, serving.queue_delay_us, serving.max_queue) == (3, 50, 7)
    assert serving.limits.max_image_pixels == 1_000_000


@pytest.mark.parametrize(
    ("flags", "lanes", "lane_batch"),
    [
        ("--layout fused --device gpu --instances 8", 0, 0),
        ("--layout fused --device gpu --instances 8 --max-batch 32", 0, 32),
        ("--layout fused --device gpu --instances 8 --lanes 0", 0, 0),
        ("--layout fused --device cpu --instances 2 --lanes 4", 4, 0),
        ("--device cpu --lanes 2", 2, 0),
    ],
)
def test_the_runner_chooses_what_the_user_did_not(flags, lanes, lane_batch, boxwright, saved):
    boxwright("build", saved(exports.yolov8()), "--precision", "fp32", *flags.split())

    serving = open_model(REPO, "export").manifest.serving
    assert (serving.lanes, serving.lane_batch) == (lanes, lane_batch)


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("--size big", 2, "--size"),
        ("--size 99999x64", 2, "--size"),
        ("--family yolov4", 2, "yolov5"),
        ("--mean 1,2", 2, "one number or three"),
        ("--std 0.229,0.224,0.225", 2, "0-255"),
        ("--instances 0", 2, "--instances"),
        ("--native --layout fused", 2, "--native"),
        ("--mean nan", 1, "finite"),
        ("--pad 300", 1, "255"),
        ("--instances masks=2", 1, "the stages are preprocess, engine, postprocess"),
        ("--lanes 2 --tensors", 1, "use --instances"),
        ("--labels coco", 1, "80 labels"),
        ("--labels absent.txt", 1, "absent.txt"),
        ("--tensors --mean 0", 1, "recipe flags"),
    ],
)
def test_a_failed_build_names_the_cause_and_keeps_the_old_model(flags, status, cause, boxwright, saved):
    source = saved(exports.yolov8())
    boxwright("build", source, "--device", "cpu")

    found, out, err = boxwright("build", source, "--device", "cpu", *flags.split())

    assert (found, out) == (status, "")
    assert cause in err
    assert current_version(REPO, "export") == 1


def test_a_missing_file_is_not_looked_for_on_the_hub(boxwright):
    assert boxwright("build", "models/yolo.onnx") == (1, "", "error: there is no file models/yolo.onnx\n")


def test_inspect_shows_tensors_family_evidence_and_recipe(boxwright, saved):
    status, out, _ = boxwright("inspect", saved(exports.yolov8()))

    assert status == 0
    assert "images float32 [batch, 3, 64, 96]" in out
    assert "yolov8, from Ultralytics' metadata, and a raw head [1, 7, 126]" in out
    assert "rgb, mean 0, std 255" in out


def test_inspect_shows_that_cutting_nms_is_the_remedy_for_its_plugin(boxwright, saved, a_gpu):
    _, out, _ = boxwright("inspect", saved(exports.end_to_end()), "--family", "yolov6")

    unchanged, prepared = (line for line in out.splitlines() if line.startswith("TensorRT"))
    assert "no EfficientNMS_TRT operator" in unchanged
    assert "has every operator" in prepared


def test_inspect_shows_the_tensors_before_it_stops_at_an_ambiguous_file(boxwright, saved):
    status, out, err = boxwright("inspect", saved(exports.yolox(decoded=True)))

    assert status == 1
    assert "images float32" in out
    assert "yolov6 or yolox" in err
