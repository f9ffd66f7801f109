import argparse
import re
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator

from benchmarks.train_shapes import as_tensor, draw_scene, small_maskrcnn
from boxwright.cpu.network import open_session
from boxwright.cuda import engines
from boxwright.cuda.engines.tensorrt_api import load_tensorrt
from boxwright.manifest import BuilderOptions
from boxwright_client.contract import Parameters
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.chains import StageOptions
from boxwright_tools.building.maskrcnn import prepare_checkpoint
from boxwright_tools.building.maskrcnn.weights import read_weights
from boxwright_tools.building.model_build import prepare_stages
from boxwright_tools.repository import open_model
from tests.maskrcnn.models import PICTURE, assert_same, detect, enlivened, small_v2, torchvision_answer
from tests.support.task_exports import classifier_export


@pytest.fixture
def prepare(tmp_path, options):
    def saved_and_prepared(content, **changes):
        torch.save(content, tmp_path / "model.pth")
        return prepare_checkpoint(tmp_path / "model.pth", replace(options, **changes))

    return saved_and_prepared


def test_v1_gives_torchvisions_detections(model, prepare, tmp_path):
    prepared = prepare(model.state_dict())
    assert prepared.manifest.detector.labels == ("background", "ellipse", "rectangle", "triangle")
    assert_same(*detect(prepared, tmp_path), torchvision_answer(model))


def test_a_second_stage_leaves_its_boxes_and_masks_alone(model, options, tmp_path):
    torch.save(model.state_dict(), tmp_path / "model.pth")
    onnx.save(classifier_export(), tmp_path / "colours.onnx")
    second = StageOptions(str(tmp_path / "colours.onnx"))

    (found,) = detect(prepare_stages(str(tmp_path / "model.pth"), options, [second]), tmp_path)

    assert_same(found, torchvision_answer(model))
    has_pixels = (found.boxes[:, 2:] - found.boxes[:, :2] >= 1).all(axis=1)
    assert has_pixels.any()
    assert (found.fields["det_second_scores"] >= 1 / 3).tolist() == has_pixels.tolist()


def test_v2_with_91_classes_gives_torchvisions_detections(prepare, tmp_path):
    model = small_v2()
    prepared = prepare(model.state_dict(), labels="coco")
    labels = prepared.manifest.detector.labels
    assert (labels[1], labels[90]) == ("person", "toothbrush")
    assert_same(*detect(prepared, tmp_path), torchvision_answer(model))


@pytest.mark.slow
@pytest.mark.parametrize("stock", [detection.maskrcnn_resnet50_fpn, detection.maskrcnn_resnet50_fpn_v2])
def test_stock_resnet_50_gives_torchvisions_detections(stock, prepare, tmp_path):
    torch.manual_seed(0)
    model = enlivened(stock(weights_backbone=None, min_size=160, max_size=224))
    assert_same(*detect(prepare(model.state_dict(), labels="coco"), tmp_path), torchvision_answer(model))


def test_anchors_as_they_are_written_in_python_give_torchvisions_detections(boxwright, labels_file, tmp_path):
    sizes, ratios = ((12, 20), (30, 40), (50, 70), (90, 120), (160, 200)), ((0.4, 1.5),) * 5
    torch.manual_seed(0)
    model = enlivened(small_maskrcnn(rpn_anchor_generator=AnchorGenerator(sizes, ratios)))
    torch.save(model.state_dict(), tmp_path / "own.pth")
    build = ["build", "own.pth", "--size", "160x224", "--labels", labels_file, "--device", "cpu"]

    assert "4 anchors a cell, which --anchor-sizes 32,64" in boxwright(*build).err
    assert "above 0" in boxwright(*build, "--anchor-sizes", "16,-32").err
    assert boxwright(*build, "--anchor-sizes", sizes, "--anchor-ratios", ratios).status == 0
    (found,) = detect(open_model(tmp_path / "model_repository", "own"), tmp_path / "built")
    assert_same(found, torchvision_answer(model))


def test_nothing_is_found_in_the_padding(model, prepare, tmp_path):
    (found,) = detect(prepare(model.state_dict()), tmp_path, [np.ascontiguousarray(PICTURE[:, :40])])
    # A box in the padding would be clipped to nothing on its way to source pixels.
    assert len(found.boxes) > 10
    assert (found.boxes[:, 2] > found.boxes[:, 0]).all()


def test_request_thresholds_reach_the_second_stage(model, prepare, tmp_path):
    prepared = prepare(model.state_dict())
    loose, strict, none = (
        detect(prepared, tmp_path, thresholds=Parameters(*pair))[0]
        for pair in ((0.3, 0.9), (0.3, 0.0), (1.0, 0.5))
    )
    assert len(loose.scores) == 100 > len(strict.scores) > 0
    assert (len(none.scores), none.masks) == (0, [])


def test_a_class_filter_acts_before_the_networks_own_limit(model, prepare, tmp_path):
    prepared, loose = prepare(model.state_dict()), Parameters(0.1, 0.9)
    (every,) = detect(prepared, tmp_path, thresholds=loose)
    rarest = min(set(every.class_ids.tolist()), key=every.class_ids.tolist().count)
    (found,) = detect(prepared, tmp_path, thresholds=loose, classes=prepared.manifest.detector.labels[rarest])
    among_all = every.boxes[every.class_ids == rarest]
    assert set(found.class_ids.tolist()) == {rarest}
    assert len(found.masks) > len(among_all)
    assert np.array_equal(found.boxes[: len(among_all)], among_all)


def test_each_graph_treats_a_batch_as_it_treats_single_pictures(model, prepare):
    rng = np.random.default_rng(0)
    for graph in prepare(model.state_dict()).graphs.values():
        onnx.checker.check_model(graph, full_check=True)
        session = open_session(graph.SerializeToString())
        feeds = {
            port.name: rng.uniform(0, 3, (2, *port.shape[1:])).astype(np.float32)
            for port in session.get_inputs()
        }
        if "pixels" in feeds:
            feeds["pixels"] = np.stack([PICTURE, PICTURE[::-1]])
        if "window" in feeds:
            feeds["window"] = np.array([[0, 0, 224, 160], [1, 0, 200, 100]], np.float32)
        alone = session.run(None, {name: values[1:] for name, values in feeds.items()})
        for together, single in zip(session.run(None, feeds), alone, strict=True):
            # Sorted, since nearly equal scores may change places.
            np.testing.assert_allclose(np.sort(together[1], axis=0), np.sort(single[0], axis=0), atol=1e-3)


def test_the_graphs_build_in_tensorrt_without_plugins(prepare):
    try:
        if "rtx" not in load_tensorrt().__name__:
            pytest.skip("only TensorRT-RTX builds with no GPU")
    except BoxwrightError as error:
        pytest.skip(str(error))
    for graph in prepare(small_v2().state_dict(), labels="coco").graphs.values():
        assert engines.build_plan(graph.SerializeToString(), 2, BuilderOptions())


def before_0_13(key):
    key = re.sub(r"(_blocks\.\d)\.0\.", r"\1.", key).replace("rpn.head.conv.0.0.", "rpn.head.conv.")
    return re.sub(r"mask_head\.(\d)\.0\.", lambda match: f"mask_head.mask_fcn{int(match[1]) + 1}.", key)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: {"model": weights, "args": argparse.Namespace(lr=0.02), "epoch": 25},
        lambda weights: {"model_state_dict": weights, "optimizer": {"state": {0: {"step": torch.ones(1)}}}},
        lambda weights: {"state_dict": {f"model.{key}": value for key, value in weights.items()}},
        lambda weights: {f"module._orig_mod.{key}": value for key, value in weights.items()},
        lambda weights: {before_0_13(key): value for key, value in weights.items()},
        lambda weights: {key: value.double() for key, value in weights.items()},
    ],
    ids=["references", "tutorial", "lightning", "parallel-compiled", "old-names", "float64"],
)
def test_the_usual_wrappers_give_the_same_graphs(model, prepare, wrap):
    assert prepare(wrap(model.state_dict())).graphs == prepare(model.state_dict()).graphs


def test_coco_v1_has_no_batch_norm_epsilon(model, tmp_path):
    torch.save(
        {**model.state_dict(), "backbone.body.bn1.running_var": torch.full((16,), 1e-5)}, tmp_path / "a.pth"
    )
    published = re.search(r"-(\w+)\.pth", detection.MaskRCNN_ResNet50_FPN_Weights.COCO_V1.url)[1]
    coco, other = (
        read_weights(tmp_path / "a.pth", digest).layer("backbone.body.conv1", "backbone.body.bn1").weight
        for digest in (published, "0" * 64)
    )
    np.testing.assert_allclose(coco, other * 2**0.5, rtol=1e-5)


def test_labels_may_name_the_background(model, prepare, tmp_path):
    (tmp_path / "four.txt").write_text("none\na\nb\nc\n")
    prepared = prepare(model.state_dict(), labels=str(tmp_path / "four.txt"))
    assert prepared.manifest.detector.labels == ("none", "a", "b", "c")


def without(weights, part):
    return {key: value for key, value in weights.items() if part not in key}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda weights: without(weights, "mask_"), "holds no torchvision Mask R-CNN"),
        (lambda weights: [1, 2], "holds no torchvision Mask R-CNN"),
        (lambda weights: torch.nn.Linear(1, 1), "holds Python objects"),
        (lambda weights: {"model": weights, "ema": weights}, "several models .'model', 'ema'."),
        (lambda weights: without(weights, "layer4"), "lacks the weight 'backbone.body.layer4"),
        (lambda weights: without(weights, "running_"), "lacks the weight 'backbone.body.bn1.running_var'"),
        (lambda weights: {**weights, "roi_heads.keypoint_head.0.weight": torch.ones(1)}, "unknown weight"),
        (lambda weights: {**weights, "rpn.head.cls_logits.weight": torch.ones(15, 32, 1, 1)}, "15 anchors"),
        (lambda weights: {**weights, "rpn.head.cls_logits.bias": torch.full((3,), torch.nan)}, "NaN"),
    ],
)
def test_other_checkpoints_are_refused_with_the_cause(model, prepare, spoil, message):
    with pytest.raises(BoxwrightError, match=message):
        prepare(spoil(model.state_dict()))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"size": (800, 1333)}, "multiples of 32"),
        ({"labels": None}, "--labels"),
        ({"labels": "coco"}, "80 labels, but the model has 4 classes"),
    ],
)
def test_wrong_options_are_refused_with_the_cause(model, prepare, changes, message):
    with pytest.raises(BoxwrightError, match=message):
        prepare(model.state_dict(), **changes)


@pytest.mark.parametrize("kept_bytes", [0, 5000])
def test_a_checkpoint_cut_short_is_refused(model, options, tmp_path, kept_bytes):
    path = tmp_path / "half.pth"
    torch.save(model.state_dict(), path)
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(BoxwrightError, match="damaged"):
        prepare_checkpoint(path, options)


def test_anchors_that_no_picture_confirms_are_asked_for(model, prepare, capsys):
    blind = {**model.state_dict(), "rpn.head.cls_logits.bias": torch.full((3,), -30.0)}

    with pytest.raises(BoxwrightError, match=r"too little .* to confirm them.*\n--anchor-sizes 32,64"):
        prepare(blind)
    prepare(blind, anchor_sizes=(16, 32, 64, 128, 256))
    assert "to confirm the anchors that were given" in capsys.readouterr().err


def with_statistics_of(**settings):
    """A model whose first batch norm has seen drawn scenes, normalised as `settings` say."""
    torch.manual_seed(0)
    model, random = small_maskrcnn(**settings), np.random.default_rng(0)
    batch, _ = model.transform([as_tensor(draw_scene(random, 160, 224).rgb) for _ in range(16)])
    body = model.backbone.body
    body.bn1.momentum = 1
    with torch.no_grad():
        body.bn1(body.conv1(batch.tensors))
    return model.state_dict()


@pytest.mark.parametrize(("std", "flags"), [(1, "--mean 0 --std 255"), (1 / 255, "--mean 0 --std 1")])
def test_a_checkpoint_that_was_trained_on_unnormalised_values_is_asked_about(prepare, std, flags):
    checkpoint = with_statistics_of(image_mean=[0] * 3, image_std=[std] * 3)

    with pytest.raises(BoxwrightError, match=f"first batch norm.*\n{flags}\n"):
        prepare(checkpoint)
    stated = prepare(checkpoint, recipe={"mean": (0, 0, 0), "std": (255 * std,) * 3})
    assert stated.manifest.detector.recipe.mean == (0, 0, 0)


def test_a_checkpoint_that_was_trained_on_normalised_values_is_not_asked_about(prepare):
    assert prepare(with_statistics_of()).manifest.detector.recipe.mean[0] == 123.675


def test_another_size_of_box_pooling_is_refused(model, prepare):
    checkpoint = model.state_dict()
    checkpoint["roi_heads.box_head.fc6.weight"] = checkpoint["roi_heads.box_head.fc6.weight"].repeat(1, 4)

    with pytest.raises(BoxwrightError, match="pools each box to 196 cells"):
        prepare(checkpoint)
