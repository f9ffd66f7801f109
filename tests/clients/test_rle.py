import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as coco_mask

from boxwright_client import rle
from boxwright_client.errors import InvalidInputError

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
masks = arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=40))


@seeded
@given(masks)
def test_encoding_equals_pycocotools_and_round_trips(mask):
    counts = rle.encode(mask)
    assert counts == coco_mask.encode(np.asfortranarray(mask, dtype=np.uint8))["counts"]
    np.testing.assert_array_equal(rle.decode(counts, *mask.shape), mask)
    np.testing.assert_array_equal(rle.decode(counts.decode(), *mask.shape), mask)


@seeded
@given(masks, st.tuples(*[st.integers(0, 3)] * 4))
def test_the_crop_is_the_mask_within_its_tight_box(mask, margins):
    mask = np.pad(mask, (margins[:2], margins[2:]))
    crop, left, top = rle.decode_cropped(rle.encode(mask), *mask.shape)
    rows, columns = np.nonzero(mask)
    if not len(rows):
        assert crop.shape == (0, 0)
        return
    assert (left, top) == (columns.min(), rows.min())
    np.testing.assert_array_equal(crop, mask[top : rows.max() + 1, left : columns.max() + 1])


@seeded
@given(st.lists(st.integers(0, 120_000_000), max_size=12))
def test_long_runs_round_trip(runs):
    assert rle.string_to_counts(rle.counts_to_string(runs)).tolist() == runs


@pytest.mark.parametrize("run", [2**bits + step for bits in (4, 9, 14, 19, 24) for step in (-1, 0, 1)])
def test_runs_at_the_edge_of_a_digit_equal_pycocotools(run):
    runs = [run, run + 7, 1, 7, run + 1]
    expected = coco_mask.frPyObjects({"counts": runs, "size": [1, sum(runs)]}, 1, sum(runs))
    assert rle.counts_to_string(runs) == expected["counts"]


@settings(seeded, max_examples=500)
@given(st.binary(max_size=24) | st.text([chr(code) for code in range(48, 112)], max_size=24) | st.text())
def test_any_text_gives_a_mask_or_a_refusal(counts):
    try:
        mask = rle.decode(counts, 4, 5)
    except InvalidInputError as error:
        assert "mask" in str(error)
    else:
        assert mask.shape == (4, 5)
        assert rle.decode_cropped(counts, 4, 5)[0].sum() == mask.sum()


def test_counts_of_another_size_are_refused():
    with pytest.raises(InvalidInputError, match="5 wide and 4 high"):
        rle.decode(rle.encode(np.ones((4, 4))), 4, 5)
