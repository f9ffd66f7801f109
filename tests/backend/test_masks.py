import tracemalloc

import cv2
import numpy as np
import pytest

from boxwright.cpu.masks import encode_masks
from boxwright.cpu.roi_align import roi_align
from boxwright.geometry import place, to_source
from boxwright.manifest import COEFFICIENTS, MASK_PLANES, PROTOTYPES, Recipe, RoiAlign
from boxwright_client import rle
from tests.backend.cases import MASK_KINDS, MASK_RECIPE, mask_case


def dense_masks(kind, tensors, kept, placement):
    encoded = encode_masks(kind, MASK_RECIPE, tensors, kept, placement)
    return np.array([rle.decode(counts, *placement[:2]) for counts in encoded])


@pytest.mark.parametrize("kind", MASK_KINDS)
@pytest.mark.parametrize("size", [(64, 96), (301, 203), (1, 1), (3, 500)])
def test_the_encoding_is_the_canonical_one(kind, size):
    for counts in encode_masks(kind, MASK_RECIPE, *mask_case(kind, 0, size)):
        assert rle.encode(rle.decode(counts, *size)) == counts


def test_prototype_masks_are_one_resize_then_ultralytics_crop():
    tensors, kept, placement = mask_case("prototypes", 1, (320, 480))
    xs, ys = np.meshgrid(np.arange(480), np.arange(320))
    masks = dense_masks("prototypes", tensors, kept, placement)
    for mask, row, (x1, y1, x2, y2) in zip(masks, kept[:, 6], to_source(kept[:, :4], placement), strict=True):
        logits = cv2.resize(np.tensordot(tensors[COEFFICIENTS][int(row)], tensors[PROTOTYPES], 1), (480, 320))
        expected = (logits > 0) & (x1 <= xs) & (xs < x2) & (y1 <= ys) & (ys < y2)
        assert np.array_equal(mask[abs(logits) > 1e-3], expected[abs(logits) > 1e-3])
    assert masks[0].any()


def test_padded_box_masks_are_pasted_as_torchvision_does():
    torch = pytest.importorskip("torch")
    from torchvision.models.detection.roi_heads import paste_masks_in_image

    tensors, kept, placement = mask_case("padded_box", 2, (301, 203), count=12)
    kept = kept[1:]  # torchvision clips its boxes first
    planes = torch.from_numpy(tensors[MASK_PLANES][kept[:, 6].astype(int), None])
    expected = paste_masks_in_image(planes, torch.from_numpy(to_source(kept[:, :4], placement)), (301, 203))
    differing = dense_masks("padded_box", tensors, kept, placement) != (expected[:, 0] > 0.5).numpy()
    assert differing.sum() <= 3 < (expected > 0.5).sum() / 1000


def test_box_masks_are_sampled_at_pixel_centres():
    torch = pytest.importorskip("torch")
    tensors, kept, placement = mask_case("box", 3, (301, 203), count=12)
    kept = kept[4:]
    masks = dense_masks("box", tensors, kept, placement)
    for mask, row, (x1, y1, x2, y2) in zip(masks, kept[:, 6], to_source(kept[:, :4], placement), strict=True):
        grid = np.meshgrid((np.arange(203) + 0.5 - x1) / (x2 - x1), (np.arange(301) + 0.5 - y1) / (y2 - y1))
        plane = torch.from_numpy(tensors[MASK_PLANES][int(row)]).double()[None, None]
        at = torch.from_numpy(np.stack(grid, -1) * 2 - 1)[None]
        expected = torch.nn.functional.grid_sample(plane, at, align_corners=False)[0, 0].numpy() > 0.5
        assert (mask != expected).sum() <= 1
    assert masks.any()


def test_a_one_pixel_box_gives_a_one_pixel_mask():
    tensors, kept, placement = mask_case("prototypes", 0, (320, 480))
    tensors = {name: np.ones_like(values) for name, values in tensors.items()}
    assert np.argwhere(dense_masks("prototypes", tensors, kept[1:2], placement)[0]).tolist() == [[0, 0]]


def hundred_discs(size, side):
    recipe = Recipe(height=640, width=640)
    placement = place(recipe, *size)
    corners = np.random.default_rng(0).uniform((0, 140), (640 - side, 500 - side), (100, 2))
    kept = np.column_stack([corners, corners + side, np.ones((100, 2)), np.zeros(100)]).astype(np.float32)
    disc = cv2.circle(np.zeros((28, 28), np.float32), (14, 14), 12, 1.0, -1)
    return encode_masks("box", recipe, {MASK_PLANES: disc[None]}, kept, placement)


def test_a_hundred_large_masks_at_1080p_fit_a_grpc_reply():
    assert 10_000 < sum(map(len, hundred_discs((1080, 1920), side=340))) < 4 << 20


def test_memory_follows_the_boxes_and_not_the_picture():
    tracemalloc.start()
    encoded = hundred_discs((2160, 3840), side=20)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert rle.decode(encoded[0], 2160, 3840).any()
    assert peak < 2160 * 3840 / 8


def test_roi_align_equals_torchvisions():
    torch = pytest.importorskip("torch")
    from torchvision.ops import MultiScaleRoIAlign

    random = np.random.default_rng(0)
    strides = (4, 8, 16, 32)
    features = [
        random.normal(size=(512 // stride, 640 // stride, 3)).astype(np.float32) for stride in strides
    ]
    boxes = np.sort(random.uniform(0, (640, 512), (60, 2, 2)), axis=1).reshape(-1, 4).astype(np.float32)
    boxes[:3] = [(0, 0, 0, 0), (0, 0, 640, 512), (639, 511, 640, 512)]
    step = RoiAlign(features=tuple("abcd"), strides=strides, boxes="boxes", output="pooled", size=7)
    levels = {
        name: torch.from_numpy(level).permute(2, 0, 1)[None]
        for name, level in zip("abcd", features, strict=True)
    }
    expected = MultiScaleRoIAlign(list("abcd"), 7, 2)(levels, [torch.from_numpy(boxes)], [(512, 640)])
    assert roi_align(step, features, boxes) == pytest.approx(expected.permute(0, 2, 3, 1).numpy(), abs=1e-3)
