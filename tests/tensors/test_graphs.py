"""What `--tensors` reads from a graph."""

import ast

import numpy as np
import onnx
import pytest

from boxwright.manifest import ShapeRange, TensorSpec
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.source_options import SourceOptions
from boxwright_tools.building.tensors import prepare_tensors, with_shape_ranges
from tests.support.server import with_serving
from tests.tensors.models import save

RESIZABLE = "g (float[b,3,h,w] x) => (float[b,3,h,w] y) { y = Relu(x) }"
TOP_K = """g (float[b,1,h,w] x) => (float[b,3000] y, int64[b,3000] at) {
    flat = Flatten(x)
    k = Constant<value=int64[1] {3000}>()
    y, at = TopK(flat, k)
}"""


def prepare(path, **options):
    return prepare_tensors(path, SourceOptions(tensors=True, **options))


def ranges(prepared):
    return with_shape_ranges(with_serving(prepared, device="gpu", max_batch=4)).manifest.builder.shapes


def test_the_graph_is_kept_as_it_is_and_its_weights_are_not_inputs(tmp_path):
    text = "g (float16[b,3] x, float16[3] w) => (float16[b,3] y) { y = Mul(x, w) }"
    path = save(tmp_path, text, {"note": "kept"}, w=np.ones(3, np.float16))
    prepared = prepare(path)
    model = prepared.manifest.model
    assert prepared.graphs[model.network.file] == onnx.load(path)
    assert (model.inputs, model.outputs) == (
        (TensorSpec("x", "float16", (3,)),),
        (TensorSpec("y", "float16", (3,)),),
    )
    assert (model.metadata, prepared.manifest.precision) == ({"note": "kept"}, "fp16")


@pytest.mark.parametrize(
    ("text", "batched"),
    [
        ("g (float[b,3] x) => (float[b,3] y) { y = Softmax<axis=1>(x) }", True),
        ("g (int64[b] x) => (int64[b] y) { y = Neg(x) }", True),
        ("g (float[1,3] x) => (float[1,3] y) { y = Relu(x) }", False),
        ("g (float[b,3] x) => (float[b,3] y) { y = Softmax<axis=0>(x) }", False),
        ("g (float[b,3] x) => (float[n,3] y) { y = Concat<axis=0>(x, x) }", False),
        ("g (float[b,3] x) => (float[n,m] y) { y = Transpose(x) }", False),
        ("g (int32[t,1] x) => (int32[t,1] y) { a = Constant<value=int32 {0}>() y = CumSum(x, a) }", False),
        ("g (float[b,3] x) => (int64[n,2] y) { at = NonZero(x) y = Transpose(at) }", False),
        ("g (float[b,3] x) => (float[b,3] y) { y = SomePlugin_TRT(x) }", False),
    ],
)
def test_requests_share_a_batch_only_if_rows_stay_apart(tmp_path, text, batched):
    assert prepare(save(tmp_path, text)).manifest.model.network.batched == batched


def test_a_row_count_recorded_from_the_example_input_is_not_believed(tmp_path):
    path = save(tmp_path, "g (float[1,3] x) => (int64[7,2] y) { at = NonZero(x) y = Transpose(at) }")
    assert prepare(path).manifest.model.outputs[0].shape == (-1, 2)


def test_an_undeclared_output_shape_is_inferred(tmp_path):
    path = save(tmp_path, "g (float[b,2,3] x) => (float[] y) { y = Flatten(x) }")
    assert prepare(path).manifest.model.outputs[0].shape == (6,)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("g (bfloat16[2] x) => (float[2] y) { y = Cast<to=1>(x) }", {}, "'x' of g.onnx is bfloat16"),
        (
            "g (float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x) }",
            {},
            "'y' in g.onnx is not a tensor",
        ),
        ("g () => (float[1] y) { y = Constant<value=float[1] {1}>() }", {}, "at least one input"),
        (
            "g (float[1,3,8,8] x) => (float[1,3,8,8] y) { y = Relu(x) }",
            {"size": (4, 4)},
            "--size does not apply",
        ),
        (RESIZABLE, {"family": "yolov8"}, "neither --family"),
    ],
)
def test_what_cannot_be_served_is_refused_with_its_cause(tmp_path, text, options, cause):
    with pytest.raises(BoxwrightError, match=cause):
        prepare(save(tmp_path, text), **options)


def test_labels_replace_the_names_in_the_metadata_and_must_be_as_many(tmp_path):
    path = save(tmp_path, RESIZABLE, {"names": "{0: 'a', 1: 'b'}"})
    (tmp_path / "labels.txt").write_text("cat\ndog's\n")
    names = prepare(path, labels=str(tmp_path / "labels.txt")).manifest.model.metadata["names"]
    assert ast.literal_eval(names) == {0: "cat", 1: "dog's"}
    with pytest.raises(BoxwrightError, match="80 labels, but the model has 2"):
        prepare(path, labels="coco")


@pytest.mark.parametrize(
    ("text", "metadata", "size", "smallest", "largest"),
    [
        (RESIZABLE, {"imgsz": "[96, 128]", "stride": "32"}, None, (1, 3, 32, 32), (4, 3, 96, 128)),
        (RESIZABLE, {"imgsz": "[96, 128]", "stride": "32"}, (64, 64), (1, 3, 32, 32), (4, 3, 64, 64)),
        (RESIZABLE, {}, (48, 80), (1, 3, 48, 80), (4, 3, 48, 80)),
        (TOP_K, {"imgsz": "[128, 128]", "stride": "32"}, None, (1, 1, 64, 64), (4, 1, 128, 128)),
        ("g (float[n,3] x) => (float[n,3] y) { y = Softmax<axis=0>(x) }", {}, None, (1, 3), (4, 3)),
    ],
)
def test_tensorrt_gets_the_range_that_the_export_implies(tmp_path, text, metadata, size, smallest, largest):
    assert ranges(prepare(save(tmp_path, text, metadata), size=size)) == {
        "x": ShapeRange(smallest, largest, largest)
    }


def test_no_range_is_made_up_for_an_export_that_states_no_size(tmp_path):
    assert ranges(prepare(save(tmp_path, RESIZABLE))) == {}
