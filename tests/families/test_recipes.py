"""Families whose files look alike, and whose recipes and labels must still come out right."""

import json

import numpy as np
import pytest
from onnx import helper

from boxwright.geometry import place
from boxwright.manifest import Recipe
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.families.family import IMAGENET
from tests.families import exports
from tests.families.exports import CELLS, HEIGHT, NAMES, WIDTH, Network
from tests.support.task_exports import pose_export

PICTURE = np.zeros((HEIGHT, WIDTH, 3), np.uint8)


def recipe_of(prepared):
    return prepared.manifest.detector.recipe


@pytest.mark.parametrize(("stride", "values"), [(2, {"mean": (0, 0, 0), "std": (255,) * 3}), (16, IMAGENET)])
def test_deimv2_is_normalised_only_with_a_vit_backbone(stride, values, prepare, capsys):
    def first_layer(net, picture):
        return net.op("Conv", picture, np.ones((3, 3, stride, stride), np.float32), strides=[stride] * 2)

    recipe = recipe_of(prepare(exports.rtdetr_authors(first_layer)))

    assert {"mean": recipe.mean, "std": recipe.std} == values
    assert ("ImageNet" in capsys.readouterr().err) == (values is IMAGENET)


def test_rtmdet_takes_bgr_at_the_top_left(prepare):
    recipe = recipe_of(prepare(exports.mmdeploy()))

    assert (recipe.channel_order, recipe.placement, recipe.pad) == ("bgr", "top_left", (114,) * 3)
    assert (recipe.mean, recipe.std) == ((103.53, 116.28, 123.675), (57.375, 57.12, 58.395))


def test_another_of_mmdeploys_detectors_is_not_given_rtmdets_recipe(prepare):
    with pytest.raises(BoxwrightError, match="choose with --family"):
        prepare(exports.mmdeploy(layers=None))


@pytest.mark.parametrize("make", [exports.mmdeploy, exports.yolo_nas])
def test_the_shortlist_in_front_of_an_nms_is_cut_off_with_it(make, prepare):
    prepared = prepare(make(), multi_label=False)

    assert prepared.manifest.detector.outputs[0].shape == (CELLS, 6)
    assert "TopK" not in {node.op_type for node in prepared.graphs["model.onnx"].graph.node}


def test_a_shortlist_whose_boxes_are_changed_afterwards_stays(prepare, detect):
    net = Network(batch=1)
    boxes, table = exports.shortlisted(net, 20)
    kept = exports.standard_nms(net, net.op("Add", boxes, 2.0), net.transpose(table, 0, 2, 1))

    (found,) = detect(prepare(net.finish(kept=kept), family="yolo-nas"), [PICTURE])

    np.testing.assert_allclose(found.boxes, exports.OBJECTS[[0, 2], :4] + 2)


@pytest.mark.parametrize(("divides", "std"), [(False, 255), (True, 1)])
def test_yolo_nas_is_divided_by_255_once(divides, std, prepare, capsys):
    assert recipe_of(prepare(exports.yolo_nas(divides=divides))).std == (std,) * 3
    assert "give --std 1" in capsys.readouterr().err


def test_yolo_nas_fits_a_picture_into_636_of_its_640_pixels(prepare):
    net = Network(size=(640, 640))
    export = net.finish(boxes=net.emit(exports.corners(8400)), scores=net.emit(exports.scores(8400)))

    usual, filled = (prepare(export, family="yolo-nas", recipe=flags) for flags in ({}, {"margin": 0}))

    assert place(recipe_of(usual), 480, 640).window == (2, 81, 638, 558)
    assert place(recipe_of(filled), 480, 640).window == (0, 80, 640, 560)
    with pytest.raises(ValueError, match="no room"):
        Recipe(height=64, width=640, margin=32)


def test_a_constant_that_graph_surgery_left_without_an_output_is_dropped(prepare):
    export = exports.yolo_nas()
    export.graph.node.append(helper.make_node("Constant", [], [], value=export.graph.initializer[0]))

    assert prepare(export).manifest.provenance.family == "yolo-nas"


def rfdetr_stating(names, background):
    stated = {"means": [0.5] * 3, "stds": [0.2] * 3, "class_id_to_name": names, "num_select": 300}
    return exports.rfdetr(background, metadata={"rfdetr_inference": json.dumps(stated)})


@pytest.mark.parametrize(
    ("names", "background", "labels"),
    [(dict(enumerate(NAMES)), True, NAMES), ({1: "dog", 2: "bird"}, False, ("N/A", "dog", "bird"))],
)
def test_rfdetrs_metadata_gives_its_labels_and_values(names, background, labels, prepare, detect):
    prepared = prepare(rfdetr_stating(names, background), labels=None)

    assert prepared.manifest.detector.labels == labels
    assert (recipe_of(prepared).mean, recipe_of(prepared).std) == ((127.5,) * 3, (51,) * 3)
    assert detect(prepared, [PICTURE])[0].class_ids.tolist() == [1, 1, 2]


@pytest.mark.parametrize("names", [{-1: "dog"}, {10**12: "dog"}, {0: " "}, ["dog"]])
def test_rfdetrs_damaged_metadata_is_named(names, prepare):
    with pytest.raises(BoxwrightError, match="cannot use the model's rfdetr_inference metadata"):
        prepare(rfdetr_stating(names, False))


@pytest.mark.parametrize(("columns", "classes"), [(91, 91), (81, 80)])
def test_rfdetrs_last_coco_class_is_the_toothbrush(columns, classes, prepare, detect):
    net = Network("input")
    logits = np.full((10, columns), -9.0)
    logits[1, classes - 1] = 2
    export = net.finish(dets=net.emit(exports.fractions(10, [1, 4, 7])), labels=net.emit(logits))
    prepared = prepare(export, labels="coco")

    (found,) = detect(prepared, [PICTURE])

    assert [prepared.manifest.detector.labels[number] for number in found.class_ids] == ["toothbrush"]
    assert recipe_of(prepared) == Recipe(height=HEIGHT, width=WIDTH, resize="stretch", **IMAGENET)


@pytest.mark.parametrize(
    ("stated", "names"),
    [
        ("{0: ['nose', 'tail'], 2: ['beak', 'wing']}", (("nose", "tail"), (), ("beak", "wing"))),
        ("{0: ['nose']}", ()),
        ("{0: [", ()),
    ],
)
def test_keypoint_names_come_from_the_metadata(stated, names, prepare):
    export = pose_export(points=2)
    export.metadata_props.add(key="kpt_names", value=stated)

    assert prepare(export).manifest.detector.keypoint_names == names
