"""A model that was trained with another recipe than its family's usual one gets it, or `build` asks."""

import cv2
import numpy as np
import onnx
import pytest

from boxwright.manifest import Recipe
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building import families
from boxwright_tools.building.families.family import IMAGENET, UNIT_RANGE, UNSCALED
from boxwright_tools.building.families.picture_input import picture_input
from boxwright_tools.building.graphs import surgery
from boxwright_tools.building.graphs.builder import GraphBuilder
from boxwright_tools.building.graphs.onnx_file import load_onnx, normalised
from boxwright_tools.building.source_options import SourceOptions
from tests.families.exports import NAMES, Network

SIDE = 64
CELLS = sum((SIDE // stride) ** 2 for stride in (8, 16, 32))
LUMA = np.array([0.299, 0.587, 0.114])


def trained_on(model, recipe, order, values):
    """`model`, which takes `recipe`, with a layer in front that makes it take another order and values."""
    model = normalised(model)
    picture, body = picture_input(model).name, list(model.graph.node)
    del model.graph.node[:]
    mean, std = (
        np.array(values[name])[:: 1 if recipe.channel_order == "rgb" else -1] for name in ("mean", "std")
    )
    weights = np.diag(std / recipe.std)[:, :: 1 if order == recipe.channel_order else -1, None, None]
    layer = (np.float32(each) for each in (weights, (mean - recipe.mean) / recipe.std))
    converted = GraphBuilder(model, "folded/").op("Conv", picture, *layer)
    for node in body:
        node.input[:] = [converted if name == picture else name for name in node.input]
    model.graph.node.extend(body)
    return model


def blob_finder(layout, order="rgb", values=UNIT_RANGE, colour=(1, 0, -1), lead=0.15, edge_weights=LUMA):
    """Boxes the pixels that have `lead` along `colour`. It is sure while its input spans about 0 to 1.

    Its first layer has edge filters, as a trained network's has.
    """
    net = Network("image", size=(SIDE, SIDE))
    filters = np.random.default_rng(0).normal(size=(8, 1, 3, 3)) * edge_weights[:, None, None]
    edges = net.op("ReduceMean", net.op("Conv", "image", np.float32(filters)), keepdims=0)
    leads = net.op("Conv", "image", np.float32(colour).reshape(1, 3, 1, 1))
    lit = net.cast(net.op("Greater", leads, lead))

    def highest(tensor):
        return net.reduce_max(net.reshape(tensor, 0, 1, -1), 2)

    places = np.mgrid[:SIDE, :SIDE].astype(np.float32)[::-1]
    near = [net.op("Sub", float(SIDE), highest(net.op("Mul", lit, SIDE - each))) for each in places]
    far = [highest(net.op("Mul", lit, each + 1)) for each in places]
    span = net.op("Add", net.op("Add", highest("image"), highest(net.op("Neg", "image"))), 0.05)
    sureness = net.op("Min", span, net.op("Reciprocal", span))
    score = net.op("Add", net.op("Mul", sureness, highest(lit)), net.op("Mul", edges, 0.0))
    boxes = net.op("Pad", net.concat([*near, *far], 2), net.integers(0, 0, 0, 0, CELLS - 1, 0))
    scores = net.op("Pad", score, net.integers(0, 0, 0, 0, CELLS - 1, len(NAMES) - 1))
    export = net.finish(boxes=boxes, scores=net.transpose(scores, 0, 2, 1) if layout == "paddle" else scores)
    surgery.prune(export)
    return trained_on(export, Recipe(height=SIDE, width=SIDE), order, values)


def values_of(recipe):
    step = 1 if recipe.channel_order == "rgb" else -1
    return recipe.channel_order, {"mean": recipe.mean[::step], "std": recipe.std[::step]}


@pytest.mark.parametrize(
    ("family", "order", "values"),
    [
        ("paddle", "rgb", IMAGENET),
        ("paddle", "rgb", UNIT_RANGE),
        ("paddle", "bgr", IMAGENET),
        ("yolo-nas", "rgb", UNIT_RANGE),
        ("yolo-nas", "rgb", UNSCALED),
        ("yolo-nas", "bgr", UNSCALED),
        ("rtmdet", "bgr", IMAGENET),
        ("rtmdet", "rgb", IMAGENET),
    ],
)
def test_the_clear_winner_is_taken(family, order, values, prepare):
    prepared = prepare(blob_finder(family, order, values), family=family)

    assert values_of(prepared.manifest.detector.recipe) == (order, values)


def test_the_pictures_tell_the_order_where_the_first_layer_does_not(prepare):
    export = blob_finder("yolo-nas", "bgr", lead=0.4, edge_weights=np.ones(3))

    prepared = prepare(export, family="yolo-nas", recipe=UNIT_RANGE)

    assert prepared.manifest.detector.recipe.channel_order == "bgr"


def test_a_model_of_other_objects_is_asked_about_until_pictures_or_flags_settle_it(
    boxwright, labels_file, tmp_path
):
    onnx.save(blob_finder("paddle", colour=(-1, 2, -1), lead=1.8), tmp_path / "green.onnx")
    (tmp_path / "own").mkdir()
    for number in range(2):
        picture = np.zeros((SIDE, SIDE, 3), np.uint8)
        cv2.imwrite(
            str(tmp_path / "own" / f"{number}.png"),
            cv2.circle(picture, (30, 30), 20 + number, (0, 255, 0), -1),
        )
    build = ["build", "green.onnx", "--family", "paddle", "--labels", labels_file, "--device", "cpu"]

    asked = boxwright(*build)

    assert asked.status == 1
    assert "--check-images DIR" in asked.err
    assert "--channel-order rgb --mean 0 --std 255" in asked.err.splitlines()
    assert not (tmp_path / "model_repository" / "green").exists()
    assert "rgb, mean 0, std 255" in boxwright(*build, "--check-images", "own").out
    assert "rgb, mean 0, std 255" in boxwright(*build, "--mean", "0", "--std", "255").out


def test_a_first_layer_that_the_pictures_do_not_bear_out_is_asked_about(prepare):
    export = blob_finder("yolo-nas", "bgr", lead=9.0)

    with pytest.raises(BoxwrightError, match="first layer looks trained on bgr"):
        prepare(export, family="yolo-nas", recipe={"std": (255,) * 3})


def test_a_recipe_that_is_not_the_familys_is_asked_about(prepare):
    with pytest.raises(BoxwrightError, match=r"far more with another recipe.*\n.*bgr --mean 0 --std 1\n"):
        prepare(blob_finder("rtmdet", "bgr", UNSCALED), family="rtmdet")


def test_the_users_flags_are_never_overruled(prepare):
    flags = {"channel_order": "rgb", "mean": (0, 0, 0), "std": (1, 1, 1)}

    prepared = prepare(blob_finder("paddle", "bgr", IMAGENET), family="paddle", recipe=flags)

    assert values_of(prepared.manifest.detector.recipe) == ("rgb", UNSCALED)


def identified(model, name, **options):
    needed = {"yolox_nano": {"family": "yolox"}, "rtmdet_nano_person": {"size": (320, 320)}}.get(name, {})
    return families.identify(model, SourceOptions(**needed, **options)).recipe


@pytest.mark.slow
def test_every_trained_model_keeps_its_familys_recipe(data_dir):
    paths = sorted((data_dir / "models").glob("*.onnx"))
    assert paths
    for path in paths:
        model = load_onnx(path)
        assert identified(model, path.stem) == identified(model, path.stem, skip_checks=True), path.stem


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "order", "values"),
    [
        ("picodet_xs", "rgb", UNIT_RANGE),
        ("picodet_xs", "rgb", UNSCALED),
        ("picodet_xs", "bgr", IMAGENET),
        ("deimv2_atto", "rgb", IMAGENET),
        ("rtmdet_nano_person", "rgb", IMAGENET),
        ("yolox_nano", "rgb", IMAGENET),
        ("yolov8n", "bgr", UNIT_RANGE),
        ("yolov5n", "bgr", UNIT_RANGE),
        ("yolo26n-pose", "bgr", UNIT_RANGE),
        ("yolo26n-cls", "bgr", UNIT_RANGE),
    ],
)
def test_a_trained_model_with_another_recipe_folded_in_gets_it(name, order, values, data_dir):
    model = load_onnx(data_dir / "models" / f"{name}.onnx")

    folded = trained_on(model, identified(model, name, skip_checks=True), order, values)

    assert values_of(identified(folded, name)) == (order, values)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "values", "flags"),
    [
        ("yolov8n", IMAGENET, "rgb --mean 123.675"),
        ("yolov5n", IMAGENET, "rgb --mean 123.675"),
        ("yolov5n", {"mean": (127.5,) * 3, "std": (127.5,) * 3}, "rgb --mean 127.5"),
        ("rtmdet_nano_person", UNIT_RANGE, "bgr --mean 0 --std 255"),
        ("rtmdet_nano_person", {"mean": (127.5,) * 3, "std": (127.5,) * 3}, "bgr --mean 127.5"),
    ],
)
def test_a_trained_model_with_values_foreign_to_its_family_is_asked_about(name, values, flags, data_dir):
    model = load_onnx(data_dir / "models" / f"{name}.onnx")
    recipe = identified(model, name, skip_checks=True)

    with pytest.raises(BoxwrightError, match=f"another mean and std.*\n--channel-order {flags}"):
        identified(trained_on(model, recipe, recipe.channel_order, values), name)


@pytest.mark.slow
def test_a_classifier_that_has_lost_its_metadata_is_asked_about(data_dir):
    model = load_onnx(data_dir / "models" / "yolo26n-cls.onnx")
    del model.metadata_props[:]

    with pytest.raises(BoxwrightError, match=r"far more.*\n--channel-order rgb --mean 0 --std 255\n"):
        families.identify(model, SourceOptions(family="classifier"))


@pytest.mark.slow
def test_pictures_of_other_objects_change_nothing(data_dir):
    model = load_onnx(data_dir / "models" / "picodet_xs.onnx")

    with_aerial = identified(model, "picodet_xs", trial_images=data_dir / "dota" / "images" / "val")

    assert with_aerial == identified(model, "picodet_xs")
