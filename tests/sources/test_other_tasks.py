"""Models that are no detectors are named for what they are."""

import json

import numpy as np
import onnx
import pytest

from tests.families.exports import HEIGHT, WIDTH, Network

LIBRARY_WORDS = ("ONNX Runtime", "Unrecognized", "AutoModel", "Traceback")


def maps(shape, name="output", metadata=None):
    net = Network("pixel_values")
    return net.finish(metadata, **{name: net.emit(np.zeros(shape))})


def class_ids():
    net = Network()
    graph = net.finish(output=net.cast(net.emit(np.zeros((HEIGHT, WIDTH))), onnx.TensorProto.INT64))
    graph.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    return graph


def prompted(text_input, **outputs):
    net = Network("pixel_values")
    net.input(text_input, 16, element=onnx.TensorProto.INT64)
    return net.finish(**{name: net.emit(np.zeros(shape)) for name, shape in outputs.items()})


def in_patches_of_14():
    """Its sides are open, but it cannot run at the size that a detector is given."""
    net = Network(size=("height", "width"))
    graph = net.finish(output=net.reshape("images", 0, 3, 14, -1))
    graph.graph.output[0].CopyFrom(
        onnx.helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, ["batch", 150, "h", "w"])
    )
    return graph


def assert_named(boxwright, source, task, *flags):
    for command in ("build", "inspect"):
        result = boxwright(command, source, *flags)
        assert result.status == 1
        message = " ".join(result.err.split())
        assert task in message
        assert "--tensors" in message
        assert not any(word in message for word in LIBRARY_WORDS)


@pytest.mark.parametrize(
    ("make", "task"),
    [
        (lambda: prompted("input_ids", logits=(9, 2), pred_boxes=(9, 4)), "open-vocabulary detector"),
        (lambda: prompted("input_ids", logits_per_image=(2,)), "pictures and text"),
        (lambda: maps((HEIGHT, WIDTH), "predicted_depth"), "is a depth estimation model"),
        (lambda: maps((HEIGHT, WIDTH)), "depth estimation or foreground"),
        (lambda: maps((1, HEIGHT // 2, WIDTH // 2)), "depth estimation or foreground"),
        (lambda: maps((19, HEIGHT // 4, WIDTH // 4), "logits"), "semantic segmentation"),
        (lambda: maps((HEIGHT, WIDTH, 21)), "semantic segmentation"),
        (lambda: maps((7, 5), metadata={"task": "semantic"}), "semantic segmentation"),
        (class_ids, "semantic segmentation"),
        (in_patches_of_14, "semantic segmentation"),
        (lambda: maps((3, 2 * HEIGHT, 2 * WIDTH)), "image-to-image"),
        (lambda: maps((25, 32), "last_hidden_state"), "feature extractor"),
    ],
)
def test_a_graph_of_another_task_is_named(make, task, boxwright, tmp_path):
    onnx.save(make(), tmp_path / "other.onnx")

    assert_named(boxwright, tmp_path / "other.onnx", task)


@pytest.mark.parametrize(
    ("kind", "architecture", "task", "flags"),
    [
        ("grounding-dino", "GroundingDinoForObjectDetection", "open-vocabulary detector", ()),
        ("grounding-dino", None, "open-vocabulary detector", ()),
        ("depth_anything", "DepthAnythingForDepthEstimation", "depth estimation", ()),
        ("dpt", "DPTForSemanticSegmentation", "semantic segmentation", ()),
        (
            "segformer",
            "SegformerForSemanticSegmentation",
            "semantic segmentation",
            ("--family", "classifier"),
        ),
        ("mask2former", "Mask2FormerForUniversalSegmentation", "masks without boxes", ()),
        ("vit_mae", "ViTMAEModel", "a ViTMAEModel", ()),
        ("not_yet_invented", "NewForSomething", "a NewForSomething", ()),
    ],
)
def test_a_hugging_face_model_of_another_task_is_named(kind, architecture, task, flags, boxwright, tmp_path):
    (tmp_path / "saved").mkdir()
    config = {"model_type": kind, "architectures": architecture and [architecture]}
    (tmp_path / "saved" / "config.json").write_text(json.dumps(config))

    assert_named(boxwright, tmp_path / "saved", task, *flags)
