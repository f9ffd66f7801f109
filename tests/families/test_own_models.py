"""Exports as users really have them: fixed batches, other precisions, other recipes, damaged files."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml
from onnx import numpy_helper

from boxwright_client.errors import BoxwrightError
from boxwright_tools.building import sources
from boxwright_tools.building.graphs import dynamic_batch
from boxwright_tools.building.source_options import SourceOptions
from tests.families import exports
from tests.families.exports import CELLS, HEIGHT, WIDTH, Network

COLOUR = (200, 100, 50)
PICTURE = np.full((HEIGHT, WIDTH, 3), COLOUR, np.uint8)
GREYS = [np.full((HEIGHT, WIDTH, 3), level, np.uint8) for level in (51, 102, 204)]


def meter(net, after=lambda net, head: head):
    """YOLOv8's layout with one box. Its score is 0.5 plus a thousandth of the brightness seen."""
    table, slope = np.zeros((2, 7, CELLS))
    table[:5, 0], slope[4, 0] = [20, 20, 10, 10, 0.5], 0.001
    return net.finish(exports.ULTRALYTICS, output0=after(net, net.emit(table, slope)))


def seen(found):
    return [pytest.approx((result.scores[0] - 0.5) * 1000, abs=1e-3) for result in found]


@pytest.mark.parametrize("batch", [1, 4])
def test_a_fixed_batch_becomes_dynamic(batch, prepare, detect):
    def enlarge(net, picture):
        nothing = net.constant([])
        return net.op("Resize", picture, nothing, nothing, net.integers(batch, 3, 2 * HEIGHT, 2 * WIDTH))

    def join_a_constant(net, head):
        return net.concat([net.slice(head, 1, 0, 6), net.constant(np.zeros((batch, 1, CELLS)))], 1)

    prepared = prepare(meter(Network(batch=batch, opset=11, prepare=enlarge), join_a_constant))

    assert prepared.manifest.steps[0].batched
    assert seen(detect(prepared, GREYS)) == [0.2, 0.4, 0.8]


def first_picture_only(net, head):
    return net.op("Add", net.op("Mul", head, 0.0), net.slice(head, 0, 0, 1))


def squeezed(net, head):
    return net.op("Unsqueeze", net.op("Squeeze", head, net.integers(0)), net.integers(0))


@pytest.mark.parametrize("batch", [1, "batch"])
@pytest.mark.parametrize("fault", [first_picture_only, squeezed])
def test_a_graph_that_batches_wrongly_runs_image_by_image(fault, batch, prepare, detect):
    prepared = prepare(meter(Network(batch=batch), fault))

    assert not prepared.manifest.steps[0].batched
    assert seen(detect(prepared, GREYS)) == [0.2, 0.4, 0.8]


def test_a_tie_at_the_end_of_a_top_k_is_no_sign_of_wrong_batching():
    """On many cores, YOLO26's last row differs between a batch and a picture alone."""
    batch = np.random.default_rng(0).random((2, 300, 6))
    alone = list(batch.copy())
    alone[0][-1, :4] += 1000
    alone[1][-1, :4] += 1000
    assert dynamic_batch._agree(batch, alone, [0, 1])
    assert not dynamic_batch._agree(batch[::-1], alone, [0, 1])


def test_a_larger_fixed_batch_that_cannot_be_freed_is_refused(prepare):
    with pytest.raises(BoxwrightError, match="exactly 2 pictures; export it with a dynamic batch"):
        prepare(meter(Network(batch=2), first_picture_only))


def test_shape_arithmetic_is_folded_away(prepare, detect):
    def through_computed_shapes(net, head):
        shape = net.op("Shape", "images")
        height = net.cast(net.slice(shape, 0, 2, 3))
        head = net.op("Mul", head, net.op("Div", height, float(HEIGHT)))
        return net.op("Reshape", head, net.concat([net.slice(shape, 0, 0, 1), net.integers(7, -1)], 0))

    prepared = prepare(meter(Network(size=("height", "width")), through_computed_shapes))

    assert "Shape" not in {node.op_type for node in prepared.graphs["model.onnx"].graph.node}
    assert seen(detect(prepared, GREYS)) == [0.2, 0.4, 0.8]


def test_an_fp16_export_is_served(prepare, detect):
    model = exports.yolov8()
    for weight in model.graph.initializer:
        if weight.data_type == onnx.TensorProto.FLOAT:
            weight.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(weight).astype(np.float16), weight.name)
            )
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16

    prepared = prepare(model)

    assert prepared.manifest.precision == "fp32"
    assert detect(prepared, [PICTURE])[0].scores.tolist() == pytest.approx([0.9, 0.6], abs=1e-3)


def test_a_quantised_export_keeps_its_quantisation(prepare, detect):
    def quantise(net, picture):
        step = (net.constant(0.25), net.constant(0, np.int8))
        return net.op("DequantizeLinear", net.op("QuantizeLinear", picture, *step), *step)

    prepared = prepare(meter(Network(prepare=quantise)))

    assert prepared.manifest.precision == "int8"
    assert seen(detect(prepared, GREYS)) == [0.25, 0.5, 0.75]


def test_external_weights_are_taken_in_and_their_absence_is_named(saved, detect, tmp_path):
    source = saved(exports.yolov8(), save_as_external_data=True, location="weights.data")
    prepared = sources.prepare(source, SourceOptions())
    (tmp_path / "weights.data").unlink()

    assert len(detect(prepared, [PICTURE])[0].boxes) == 2
    with pytest.raises(BoxwrightError, match=r"needs its weight file.*weights\.data"):
        sources.prepare(source, SourceOptions())


def test_tensors_named_like_ours_do_not_collide(prepare, detect):
    net = Network("pixels")

    prepared = prepare(net.finish(candidates=net.op("Identity", exports.columns(net), output="window")))

    assert len(detect(prepared, [PICTURE])[0].boxes) == 2


@pytest.mark.parametrize(
    ("recipe", "value"),
    [
        ({}, 200 / 255),
        ({"channel_order": "bgr", "std": (1, 1, 1)}, 50),
        ({"mean": (120, 0, 0), "std": (40, 1, 1)}, 2),
    ],
)
def test_the_network_sees_the_recipes_values(recipe, value, prepare, detect):
    assert seen(detect(prepare(meter(Network()), recipe=recipe), [PICTURE])) == [value]


def test_yolov6_with_its_own_preprocessing_is_given_raw_bgr(prepare):
    def swap(net, picture):
        return net.op("Div", net.op("Gather", picture, net.integers(2, 1, 0), axis=1), 255.0)

    recipe = prepare(exports.end_to_end(prepare=swap), family="yolov6").manifest.detector.recipe

    assert (recipe.channel_order, recipe.std) == ("bgr", (1, 1, 1))


def infer_config(folder, *steps):
    resize = {"type": "Resize", "interp": 1, "keep_ratio": False, "target_size": [HEIGHT, WIDTH]}
    config = {"Preprocess": [resize, *steps, {"type": "Permute"}], "label_list": ["猫", "dog", "bird"]}
    text = yaml.safe_dump(config, allow_unicode=True)
    (folder / "infer_cfg.yml").write_text(text, encoding="utf-8-sig", newline="\r\n")


@pytest.mark.parametrize(
    ("normalise", "mean", "std"),
    [
        ({"mean": [0.2] * 3, "std": [0.4] * 3, "is_scale": True}, 51, 102),
        ({"mean": [0.2] * 3, "std": [0.4] * 3, "norm_type": "none"}, 0, 255),
        ({"mean": [104] * 3, "std": [2] * 3, "is_scale": False}, 104, 2),
    ],
)
def test_infer_cfg_gives_the_recipe_and_labels(normalise, mean, std, prepare, tmp_path):
    infer_config(tmp_path, {"type": "NormalizeImage", **normalise})

    detector = prepare(exports.paddle_yolov3(), labels=None).manifest.detector

    assert detector.labels == ("猫", "dog", "bird")
    assert (detector.recipe.resize, detector.recipe.interpolation) == ("stretch", "bilinear")
    assert detector.recipe.mean + detector.recipe.std == pytest.approx([mean] * 3 + [std] * 3)


def test_paddle_without_infer_cfg_says_what_it_assumes(prepare, capsys):
    prepare(exports.paddle_yolov3(), recipe={"std": (255, 255, 255)})
    assert "assumed" not in capsys.readouterr().err

    prepare(exports.paddle_yolov3())
    assert "PP-YOLOE+ needs --mean 0 --std 255" in capsys.readouterr().err


def test_a_step_of_infer_cfg_that_cannot_be_done_is_named(prepare, tmp_path):
    infer_config(tmp_path, {"type": "WarpAffine"})

    with pytest.raises(BoxwrightError, match=r"infer_cfg\.yml.*WarpAffine"):
        prepare(exports.paddle_yolov3())


def test_a_size_other_than_the_fixed_one_is_refused(prepare):
    with pytest.raises(BoxwrightError, match="fixed at 64x96, so --size 96x64 needs a new export"):
        prepare(exports.yolov8(), size=(96, 64))


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda _: b"version https://git-lfs.github.com/spec/v1\n", lambda whole: whole[:-900]],
)
def test_a_file_that_is_not_whole_onnx_gets_one_message(damage, saved):
    path = Path(saved(exports.yolov8()))
    path.write_bytes(damage(path.read_bytes()))

    with pytest.raises(BoxwrightError, match="is not an ONNX file, or is cut short"):
        sources.prepare(str(path), SourceOptions())


def test_a_classifier_is_pointed_to_tensors(prepare):
    net = Network()

    with pytest.raises(
        BoxwrightError, match=r"no family has these outputs \(logits \[1, 1000\]\); --tensors"
    ):
        prepare(net.finish(logits=net.emit(np.zeros(1000))))
