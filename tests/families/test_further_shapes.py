"""Which exports get further shapes, and that each shape's graph is the export's own at that size."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from boxwright.cpu.network import open_session, run_session
from boxwright.graph_files import GraphFiles
from boxwright.manifest import CANDIDATES, PIXELS, WINDOW, Provenance
from boxwright.photos import PHOTO_FILES
from boxwright_tools import repository
from boxwright_tools.building import families, sources
from boxwright_tools.building.families import further_shapes
from boxwright_tools.building.precision import PrecisionOptions, cpu_inference
from boxwright_tools.building.precision.conversion import Conversion, for_cpu
from boxwright_tools.building.precision.default_check import made_up_pictures
from boxwright_tools.building.source_options import SourceOptions
from tests.families.exports import STRIDES, ULTRALYTICS, Network

SIDE = 256


def open_export(size=("height", "width"), prepare=None, assumes_its_size=False):
    """A YOLOv8 head whose grid follows the input's size. Brighter cells score higher."""
    net, random, levels = Network(size=size), np.random.default_rng(0), []
    planes = prepare(net) if prepare else "images"
    spread = net.op("Conv", planes, random.uniform(0, 0.1, (16, 3, 1, 1)).astype(np.float32))
    for stride in STRIDES:
        pooled = net.op("AveragePool", spread, kernel_shape=[stride] * 2, strides=[stride] * 2)
        logits = net.op("Conv", pooled, random.uniform(0, 1, (16, 16, 1, 1)).astype(np.float32))
        sides = net.op("Shape", pooled)
        rows, columns = (net.cast(net.op("Gather", sides, np.array(axis))) for axis in (2, 3))
        xs = net.reshape(net.op("Range", 0.5, columns, 1.0), 1, 1, 1, -1)
        ys = net.reshape(net.op("Range", 0.5, rows, 1.0), 1, 1, -1, 1)
        zeros = net.op("Mul", net.slice(logits, 1, 0, 1), 0.0)
        cell = net.op("Div", float(SIDE), rows) if assumes_its_size else float(stride)
        box = [net.op("Mul", net.op("Add", zeros, value), cell) for value in (xs, ys, 3.0, 3.0)]
        scores = net.op("Sigmoid", net.op("Sub", net.slice(logits, 1, 0, 3), 1.0))
        levels.append(net.reshape(net.concat([*box, scores], 1), 0, 7, -1))
    return net.finish(ULTRALYTICS | {"imgsz": f"[{SIDE}, {SIDE}]"}, output0=net.concat(levels, 2))


@pytest.fixture
def prepare(tmp_path):
    def prepare_(model, **options):
        onnx.save(model, tmp_path / "export.onnx")
        return sources.prepare(str(tmp_path / "export.onnx"), SourceOptions(skip_checks=True, **options))

    return prepare_


def sizes_of(prepared):
    return [(shape.height, shape.width) for shape in prepared.manifest.detector.shapes]


def candidates_of(graph):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 160, SIDE, 3), np.uint8)
    feeds = {PIXELS: pixels, WINDOW: np.zeros((2, 4), np.float32)}
    return run_session(open_session(graph), feeds)[CANDIDATES]


def test_a_shape_is_the_export_at_that_size_and_stores_no_weights(prepare, tmp_path):
    repository.publish(tmp_path / "repo", "open", prepare(open_export()))
    folder, stored = (
        repository.current_folder(tmp_path / "repo", "open"),
        repository.open_model(tmp_path / "repo", "open"),
    )
    assert sizes_of(stored) == [(160, SIDE)]
    (step,), (constants,) = stored.manifest.shape_steps, stored.constants.values()
    assert not any(
        tuple(constant.dims[:2]) in ((16, 3), (16, 16)) for constant in constants.graph.initializer
    )
    sized = prepare(open_export(), size=(160, SIDE))
    assert not sizes_of(sized)
    expected = candidates_of(sized.graphs["model.onnx"].SerializeToString())
    np.testing.assert_array_equal(candidates_of(GraphFiles.of(folder, step).read()), expected)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_shape_follows_its_graph_into_a_lower_precision(prepare, precision, tmp_path):
    fp32, pictures = prepare(open_export()), made_up_pictures(SIDE, SIDE)
    conversion = Conversion(fp32, PrecisionOptions(precision=precision), pictures)
    if precision == "int8":
        conversion.calibrate(PHOTO_FILES)
    reduced = for_cpu(conversion.mix(conversion.reducible))
    expected, found = (next(cpu_inference.run_all(each, pictures, 1))[CANDIDATES] for each in (fp32, reduced))
    assert not np.array_equal(found, expected)
    np.testing.assert_allclose(found[..., :5], expected[..., :5], atol=0.1)


def test_a_large_network_also_gets_a_shape_for_photos(prepare, monkeypatch):
    monkeypatch.setattr(further_shapes, "_MULTIPLICATIONS_OF_A_LARGE_NETWORK", 1e6)
    assert sizes_of(prepare(open_export())) == [(192, SIDE), (160, SIDE)]


def resized_inside(net):
    empty = np.zeros(0, np.float32)
    leading = net.slice(net.op("Shape", "images"), 0, 0, 2)
    return net.op("Resize", "images", empty, empty, net.concat([leading, net.integers(SIDE, SIDE)], 0))


def with_fixed_grid(net):
    return net.op("Add", "images", np.zeros((1, 1, SIDE, SIDE), np.float32))


def with_a_coarser_map(net):
    pooled = net.op("AveragePool", "images", kernel_shape=[64] * 2, strides=[64] * 2)
    grown = net.op("Resize", pooled, np.zeros(0, np.float32), np.array([1, 1, 64, 64], np.float32))
    return net.op("Add", "images", grown)


@pytest.mark.parametrize(
    ("export", "options", "sizes"),
    [
        ({"size": (SIDE, SIDE)}, {}, []),
        ({}, {"recipe": {"resize": "stretch"}}, []),
        ({"prepare": resized_inside}, {}, []),
        ({"prepare": with_fixed_grid}, {}, []),
        ({"prepare": with_a_coarser_map}, {}, [(192, SIDE)]),
    ],
)
def test_an_export_gets_only_the_shapes_that_it_runs_faster_in(prepare, export, options, sizes):
    assert sizes_of(prepare(open_export(**export), **options)) == sizes


@pytest.mark.parametrize(("assumes_its_size", "sizes"), [(False, [(160, SIDE)]), (True, [])])
def test_a_shape_in_which_the_boxes_are_wrong_is_left_out(assumes_its_size, sizes):
    reading = families.identify(
        open_export(assumes_its_size=assumes_its_size), SourceOptions(skip_checks=True)
    )
    prepared = families.wrap(reading, None, Provenance(source="", sha256="", family="", boxwright_version=""))
    assert (
        sizes_of(families.with_further_shapes(prepared, replace(reading, options=SourceOptions()))) == sizes
    )
