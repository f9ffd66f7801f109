import shutil
import tracemalloc
from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest
from msgspec import structs
from onnx import TensorProto, numpy_helper

from boxwright.cpu.letterbox import letterbox
from boxwright.manifest import Recipe
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.graphs.surgery import producers
from boxwright_tools.building.precision import PrecisionOptions, calibration, cpu_inference
from boxwright_tools.building.precision.reduction import reduce_precision
from tests.precision.tiny import LAYERS, cell_detector, write_pictures


@pytest.fixture
def int8(pictures):
    return PrecisionOptions(precision="int8", calibration=pictures)


def quantised_layers(prepared):
    model = prepared.graphs["model.onnx"]
    onnx.checker.check_model(model, full_check=True)
    made_by = producers(model)
    sources = {
        node.name: [
            name in made_by and made_by[name].op_type == "DequantizeLinear" for name in node.input[:2]
        ]
        for node in model.graph.node
    }
    assert all(sources[name] in ([True, True], [False, False]) for name in LAYERS)
    return {name for name, dequantised in sources.items() if any(dequantised)}


@pytest.mark.parametrize(
    ("precision", "element"), [("int8", TensorProto.INT8), ("fp8", TensorProto.FLOAT8E4M3FN)]
)
def test_wide_layers_get_symmetric_pairs_with_fp16_scales(int8, precision, element):
    reduced = reduce_precision(cell_detector(), replace(int8, precision=precision))
    assert reduced.manifest.precision == precision
    assert quantised_layers(reduced) == {"first", "second", "third", "last"}
    graph = reduced.graphs["model.onnx"].graph
    weights = {weight.name: weight for weight in graph.initializer}
    for node in (node for node in graph.node if node.op_type == "QuantizeLinear"):
        scale, zero = (weights[name] for name in node.input[1:])
        assert (scale.data_type, zero.data_type) == (TensorProto.FLOAT16, element)
        assert not numpy_helper.to_array(zero).astype(np.float32).any()
        assert list(scale.dims) == ([16] if node.input[0] in weights else [])


def test_other_readers_of_a_quantised_input_get_it_exact(int8):
    reduced = reduce_precision(cell_detector("none = Sub(stem, stem)\nstirred = Add(mixed, none)"), int8)
    assert quantised_layers(reduced) == {"first", "second", "third", "last"}


def test_the_sensitive_layer_is_found_and_spared(int8, capsys):
    assert quantised_layers(reduce_precision(cell_detector(outlier=500), int8)) == {"first", "second", "last"}
    assert "kept in FP16 as sensitive: third" in capsys.readouterr().err


def test_pinned_layers_are_not_quantised(int8):
    reduced = reduce_precision(cell_detector(), replace(int8, keep_fp16=("fir*",), keep_fp32=("last",)))
    assert quantised_layers(reduced) == {"second", "third"}


def test_a_budget_that_cannot_be_met_fails_with_both_figures(int8):
    with pytest.raises(
        BoxwrightError, match=r"not accurate enough.* loses 0\.0\d+ of agreement.* budget is 0\."
    ):
        reduce_precision(cell_detector(), replace(int8, max_loss=0))


def test_annotations_make_the_check_one_of_ap(int8, pictures, capsys):
    options = replace(int8, annotations=pictures / "instances.json")
    assert "third" not in quantised_layers(reduce_precision(cell_detector(outlier=500), options))
    assert "loses 0.0000 of AP on 10 images, and the budget is 0.01" in capsys.readouterr().err


def test_black_frames_prove_nothing(int8, tmp_path):
    with pytest.raises(BoxwrightError, match=r"finds only 0 objects.*proves nothing"):
        reduce_precision(cell_detector(), replace(int8, calibration=write_pictures(tmp_path, brightness=0)))


def test_calibration_on_dark_frames_fails_on_ordinary_ones(int8, pictures, tmp_path):
    dark = write_pictures(tmp_path, brightness=0.02)
    with pytest.raises(BoxwrightError, match="INT8 is not accurate enough"):
        reduce_precision(cell_detector(), replace(int8, calibration=dark, check_images=pictures))


def test_unreadable_files_are_skipped_and_counted(int8, pictures, tmp_path, capsys):
    folder = shutil.copytree(pictures, tmp_path / "写真 1")
    (folder / "empty.JPG").touch()
    (folder / "half.png").write_bytes((folder / "0.png").read_bytes()[:60])
    assert reduce_precision(cell_detector(), replace(int8, calibration=folder)).manifest.precision == "int8"
    assert capsys.readouterr().err.count("skipped 2 unreadable of 12 images") == 1


def test_too_few_images_are_refused(int8, tmp_path):
    with pytest.raises(BoxwrightError, match="has 3 readable images, and calibration needs at least 8"):
        reduce_precision(cell_detector(), replace(int8, calibration=write_pictures(tmp_path, 3)))


def test_int8_needs_images():
    with pytest.raises(BoxwrightError, match="needs --calibration DIR"):
        reduce_precision(cell_detector(), PrecisionOptions(precision="int8"))


def test_calibration_sees_what_the_server_would_feed():
    prepared = cell_detector()
    recipe = Recipe(height=64, width=64, placement="top_left", pad=(1, 2, 3), interpolation="bicubic")
    model = structs.replace(prepared.manifest.model, recipe=recipe)
    prepared = replace(prepared, manifest=structs.replace(prepared.manifest, model=model))
    picture = np.random.default_rng(0).integers(0, 256, (37, 90, 3), np.uint8)
    (seen,) = cpu_inference.watch(prepared, {"model.onnx": ["values"]}, [picture])
    np.testing.assert_array_equal(seen["model.onnx:values"][0], letterbox(picture, recipe))


def test_ranges_are_cached_until_an_image_changes(tmp_path, cache, capsys):
    images = sorted(write_pictures(tmp_path / "pictures").glob("*.png"))

    def peak():
        limits = calibration.calibrate(cell_detector(), {"model.onnx": ["values"]}, images, "minmax")
        return limits["model.onnx"]["values"], "cached" in capsys.readouterr().err

    first, _ = peak()
    assert peak() == (first, True)
    (cache_file,) = cache.glob("calibration/*/*.json")
    cache_file.write_bytes(cache_file.read_bytes()[:20])
    assert peak() == (first, False)
    cv2.imwrite(str(images[0]), np.full((64, 64, 3), 255, np.uint8))
    assert peak() == (256, False)


def test_memory_does_not_grow_from_100_to_1000_images(pictures):
    def peak_bytes(count):
        tracemalloc.start()
        calibration.calibrate(
            cell_detector(), {"model.onnx": ["values"]}, [pictures / "0.png"] * count, "minmax"
        )
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    few = peak_bytes(100)
    assert peak_bytes(1000) < few + 1_000_000  # keeping the values would take 44 MB more


@pytest.mark.parametrize(
    ("method", "low", "high"), [("minmax", 40, 40.4), ("percentile", 4, 5), ("entropy", 3, 9)]
)
def test_each_method_treats_an_outlier_in_its_own_way(method, low, high):
    values = np.random.default_rng(0).normal(size=1_000_000).astype(np.float32)
    values[:500_000:2], values[1] = 0, -40
    assert low <= calibration.choose_limit(calibration.histogram_of(values), method) <= high
