"""Each kernel against its CPU reference. Nothing here loads TensorRT, so it suits compute-sanitizer."""

import numpy as np
import pytest

from boxwright.cpu.letterbox import letterbox
from boxwright.cpu.masks import encode_masks
from boxwright.cpu.roi_align import roi_align
from boxwright.cpu.select import has_non_finite, select
from boxwright.manifest import LEFT_OUT_CLASS, Recipe, RoiAlign, Select
from boxwright.selection import for_labels, ran_out_of_rows
from boxwright.workspace import Region, whole
from boxwright_client.contract import Parameters
from tests.backend.cases import MASK_KINDS, MASK_RECIPE, mask_case, random_candidates

pytest.importorskip("cuda.bindings")

from boxwright.cuda.kernels import compiler, masks
from boxwright.cuda.kernels.letterbox import Letterbox
from boxwright.cuda.kernels.roi_align import RoiAlignStep
from boxwright.cuda.kernels.select import FinalSelect, SelectStep
from boxwright.cuda.memory import DeviceArray, DevicePicture
from boxwright.cuda.stream import CudaStream


@pytest.fixture
def stream(gpu):
    return CudaStream()


def on_gpu(stream, values):
    array = DeviceArray(values.shape, values.dtype)
    stream.upload(array.pointer, values)
    return array


@pytest.mark.parametrize("capability", [(7, 5), (8, 7), (9, 0)], ids=["turing", "orin", "hopper"])
@pytest.mark.parametrize("source", sorted(path.stem for path in compiler.SOURCES.glob("*.cu")))
def test_every_kernel_compiles(source, capability):
    assert compiler.compile_source(source, capability).startswith(b"\x7fELF")


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "antialiased"])
@pytest.mark.parametrize(
    "settings", [{}, {"resize": "stretch"}, {"placement": "top_left", "rounding": "down"}]
)
def test_letterbox_is_within_one_level_of_the_reference(stream, interpolation, settings):
    recipe = Recipe(height=61, width=96, interpolation=interpolation, pad=(1, 2, 3), **settings)
    sizes = [(61, 96), (1, 1), (2, 4000), (667, 1000), (333, 17), (122, 192), (30, 41)]
    pictures = [np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8) for size in sizes]
    sources = [on_gpu(stream, picture) for picture in pictures]
    canvases = stream.zeros((len(sizes) + 2, 61, 96, 3), np.uint8)
    regions = [whole(DevicePicture(source.pointer, *source.shape[:2])) for source in sources]
    Letterbox(stream, recipe, canvases).run([*regions, None], first_slot=1)
    untouched, *found, blank = stream.download(canvases).astype(int)
    assert not untouched.any()
    assert (blank == (1, 2, 3)).all()
    assert np.array_equal(found[0], pictures[0])
    for canvas, picture in zip(found, pictures, strict=True):
        assert np.abs(canvas - letterbox(picture, recipe)).max() <= 1


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"interpolation": "antialiased_bicubic"},
        {"resize": "cover", "short_side": 35, "interpolation": "antialiased_bicubic", "rounding": "down"},
        {
            "resize": "cover",
            "short_side": 32,
            "interpolation": "antialiased",
            "placement": "centre_half_even",
        },
    ],
)
def test_a_region_is_resampled_as_if_it_were_cut_out_first(stream, settings):
    recipe = Recipe(height=32, width=32, **settings)
    picture = np.random.default_rng(0).integers(0, 256, (200, 301, 3), np.uint8)
    areas = [(7, 9, 32, 32), (300, 199, 1, 1), (0, 5, 301, 2), (40, 3, 91, 197), (1, 1, 9, 14)]
    source, canvases = on_gpu(stream, picture), stream.zeros((len(areas), 32, 32, 3), np.uint8)
    regions = [Region(DevicePicture(source.pointer, 200, 301), *area) for area in areas]
    Letterbox(stream, recipe, canvases).run(regions)
    for canvas, (left, top, width, height) in zip(stream.download(canvases).astype(int), areas, strict=True):
        assert np.abs(canvas - letterbox(picture[top : top + height, left : left + width], recipe)).max() <= 1


@pytest.mark.parametrize("interpolation", ["antialiased", "antialiased_bicubic"])
def test_antialiasing_rounds_as_pillow_does(stream, interpolation):
    recipe = Recipe(height=48, width=64, resize="stretch", interpolation=interpolation)
    picture = np.random.default_rng(0).integers(0, 256, (103, 137, 3), np.uint8)
    source, canvases = on_gpu(stream, picture), stream.zeros((1, 48, 64, 3), np.uint8)
    Letterbox(stream, recipe, canvases).run([whole(DevicePicture(source.pointer, 103, 137))])
    assert (stream.download(canvases)[0] != letterbox(picture, recipe)).mean() < 0.01


@pytest.mark.parametrize("resize", ["fit", "stretch"])
def test_bilinear_gives_opencvs_very_bytes(stream, resize):
    recipe, random = Recipe(height=352, width=640, resize=resize), np.random.default_rng(0)
    sizes = [
        (1, 1),
        (375, 500),
        (704, 1280),
        (1080, 1920),
        (9, 12_000),
        *random.integers(2, 900, (5, 2)).tolist(),
    ]
    canvases = stream.zeros((1, 352, 640, 3), np.uint8)
    for height, width in sizes:
        picture = random.integers(0, 256, (height, width, 3), np.uint8)
        source = on_gpu(stream, picture)
        Letterbox(stream, recipe, canvases).run([whole(DevicePicture(source.pointer, height, width))])
        assert np.array_equal(stream.download(canvases)[0], letterbox(picture, recipe)), (height, width)


def test_letterbox_takes_more_pictures_than_one_launch_holds(stream):
    recipe = Recipe(height=4, width=4)
    pictures = np.random.default_rng(0).integers(0, 256, (130, 4, 4, 3), np.uint8)
    sources, canvases = on_gpu(stream, pictures), stream.zeros(pictures.shape, np.uint8)
    Letterbox(stream, recipe, canvases).run(
        [whole(DevicePicture(sources.slot(slot), 4, 4)) for slot in range(130)]
    )
    assert np.array_equal(stream.download(canvases), pictures)


@pytest.mark.parametrize("nms", [True, False])
@pytest.mark.parametrize("count", [1, 37, 513, 8400])
def test_select_keeps_the_same_rows_as_the_reference(stream, count, nms):
    settings = [(0.25, 0.7, 100), (0, 0.5, 1000), (1, 0.5, 100), (0.5, 0, 3), (0, 1, 300), (0, 0.25, 100)]
    thresholds = [Parameters(*values) for values in settings]
    candidates = np.stack([random_candidates(seed, count) for seed in range(len(settings))])
    candidates[0, ::5, 0], candidates[0, 1::5, 4] = np.inf, np.nan
    candidates[-1, :, 4] = 0.5  # every candidate passes, and all tie
    selector = FinalSelect(stream, on_gpu(stream, candidates), nms)
    selector.run(thresholds)
    stream.synchronize()
    for kept, own, wanted in zip(selector.results(len(settings)), candidates, thresholds, strict=True):
        rows = select(own, wanted, nms)
        assert kept[:, 6].tolist() == rows.tolist()
        assert np.array_equal(kept[:, :6], own[rows])
    assert selector.met_non_finite(len(settings)) == list(map(has_non_finite, candidates, thresholds))


@pytest.mark.parametrize("oriented_column", [0, 8])
def test_select_gathers_fields_and_weighs_oriented_boxes_as_the_reference_does(stream, oriented_column):
    selections = [Parameters(0.2, 0.5, 60), Parameters(0, 0.1, 1000), Parameters(0.9, 1, 30)]
    random = np.random.default_rng(0)
    fields = random.uniform((0, 0, 0, 0, 0, 0, -4), (1, 1, 99, 99, 60, 30, 4), (3, 700, 7))
    candidates = np.dstack([[random_candidates(seed, 700) for seed in range(3)], fields]).astype(np.float32)
    candidates[0, ::7, 6], candidates[1, ::9, 10] = np.nan, 0
    selector = FinalSelect(stream, on_gpu(stream, candidates), True, oriented_column)
    selector.run(selections)
    stream.synchronize()
    for kept, own, wanted in zip(selector.results(3), candidates, selections, strict=True):
        rows = select(own, wanted, True, oriented_column)
        assert np.array_equal(kept, np.insert(own[rows], 6, rows, axis=1))
    assert selector.met_non_finite(3) == [True, False, False]


def test_select_notices_a_left_out_score_as_the_reference_does(stream):
    candidates = np.stack([random_candidates(seed, 90) for seed in range(3)])
    candidates[:, -1, 4:6] = (-0.4, LEFT_OUT_CLASS), (-0.2, LEFT_OUT_CLASS), (-1, -1)
    selector, asked = FinalSelect(stream, on_gpu(stream, candidates), True), [Parameters()] * 3
    selector.run(asked)
    stream.synchronize()
    expected = list(map(ran_out_of_rows, candidates, asked))
    assert selector.ran_out_of_rows(3) == expected == [True, False, False]


def test_a_select_step_filters_by_class(stream):
    candidates = random_candidates(0, 90)[None]
    tensors = {"in": on_gpu(stream, candidates)}
    step = SelectStep(stream, Select(candidates="in", output="out", count=5), tensors, classes=3)
    selection = for_labels(Parameters(max_detections=5, classes="b=0.1"), "abc")
    step.set_thresholds([selection])
    step.enqueue(1)
    assert np.array_equal(stream.download(tensors["out"])[0], candidates[0, select(candidates[0], selection)])


def test_a_select_step_clears_the_rows_of_the_batch_before(stream):
    candidates = random_candidates(0, 90)[None]
    tensors = {"in": on_gpu(stream, candidates)}
    step = SelectStep(stream, Select(candidates="in", output="out", count=40, iou_threshold=0.5), tensors)
    for score in (0, 0.9):
        step.set_thresholds([Parameters(score)])
        step.enqueue(1)
        stream.synchronize()
    rows = select(candidates[0], Parameters(0.9, 0.5))
    assert 0 < len(rows) < 40
    assert np.array_equal(
        stream.download(tensors["out"])[0], np.pad(candidates[0, rows], [(0, 40 - len(rows)), (0, 0)])
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float16, 4e-3)])
def test_roi_align_agrees_with_the_reference(stream, dtype, tolerance):
    random = np.random.default_rng(0)
    step = RoiAlign(
        features=("a", "b"), strides=(8, 16), boxes="boxes", output="out", size=3, canonical_side=64.0
    )
    features = [random.normal(size=(2, *size, 70)).astype(dtype) for size in [(13, 17), (7, 9)]]
    boxes = np.stack([random_candidates(seed, 20, side=150) for seed in range(2)]) - 10.3
    boxes[0, :3, :4] = [(0, 0, 0, 0), (np.nan, 0, np.inf, 9), (500, 500, 600, 600)]
    tensors = {
        name: on_gpu(stream, values)
        for name, values in zip(("a", "b", "boxes"), (*features, boxes), strict=True)
    }
    roi_step = RoiAlignStep(stream, step, tensors)
    roi_step.enqueue(2)
    expected = [roi_align(step, [level[slot] for level in features], boxes[slot]) for slot in range(2)]
    np.testing.assert_allclose(stream.download(tensors["out"]), expected, atol=tolerance)


def check_masks(stream, kind, cases):
    batch = {
        name: on_gpu(stream, np.stack([tensors[name] for tensors, _, _ in cases])) for name in cases[0][0]
    }
    encoder = masks.MaskEncoder(stream, kind, MASK_RECIPE, batch)
    found = encoder.encode([kept for _, kept, _ in cases], [placement for _, _, placement in cases])
    assert found == [encode_masks(kind, MASK_RECIPE, *case) for case in cases]


@pytest.mark.parametrize("kind", MASK_KINDS)
def test_masks_are_the_same_text_as_the_references(stream, kind):
    cases = [
        mask_case(kind, seed, size)
        for seed, size in enumerate([(64, 96), (301, 203), (1, 1), (3, 500), (33, 9)])
    ]
    nothing_found = (cases[0][0], cases[0][1][:0], cases[0][2])
    check_masks(stream, kind, [*cases[:2], nothing_found, *cases[2:]])
    check_masks(stream, kind, [nothing_found])


def test_masks_that_outgrow_the_buffers_are_still_right(stream, monkeypatch):
    monkeypatch.setattr(masks, "_WORDS_AT_ONCE", 3000)
    monkeypatch.setattr(masks, "_FIRST_RUN_CAPACITY", 10)
    check_masks(stream, "prototypes", [mask_case("prototypes", seed, (480, 700)) for seed in range(2)])
