import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from boxwright.cpu.letterbox import letterbox
from boxwright.geometry import place, to_source
from boxwright.manifest import Recipe

sides = st.integers(1, 700)
recipes = st.builds(
    Recipe,
    height=st.integers(8, 96),
    width=st.integers(8, 96),
    resize=st.sampled_from(["fit", "stretch"]),
    rounding=st.sampled_from(["half_even", "half_up", "down"]),
    interpolation=st.sampled_from(["bilinear", "bicubic", "antialiased"]),
    placement=st.sampled_from(["centre", "top_left"]),
    pad=st.just((1, 2, 3)),
)


@pytest.mark.parametrize(
    ("rounding", "source", "expected"),
    [
        ("half_even", (721, 1280), (360, 640, 140, 0)),
        ("half_up", (721, 1280), (361, 640, 139, 0)),
        ("half_even", (667, 1000), (427, 640, 106, 0)),
        ("down", (667, 1000), (426, 640, 107, 0)),
        ("half_even", (2, 4000), (1, 640, 319, 0)),
    ],
)
def test_sides_round_as_the_recipe_says(rounding, source, expected):
    assert place(Recipe(height=640, width=640, rounding=rounding), *source)[2:] == expected


@settings(derandomize=True, deadline=None, max_examples=150)
@given(recipes, sides, sides)
def test_the_picture_fills_its_window_and_padding_the_rest(recipe, height, width):
    canvas = letterbox(np.full((height, width, 3), 200, np.uint8), recipe)
    placement = place(recipe, height, width)
    left, top, right, bottom = placement.window
    expected = np.tile(np.uint8([1, 2, 3]), (recipe.height, recipe.width, 1))
    expected[top:bottom, left:right] = 200
    assert np.array_equal(canvas, expected)
    assert placement.height == recipe.height or placement.width == recipe.width


@settings(derandomize=True, deadline=None, max_examples=150)
@given(recipes, sides, sides, st.lists(st.floats(0, 1), min_size=4, max_size=4))
def test_a_box_comes_back_to_where_it_was(recipe, height, width, fractions):
    placement = place(recipe, height, width)
    in_network = np.multiply(fractions, [placement.width, placement.height] * 2) + placement.window[:2] * 2
    found = to_source(in_network.astype(np.float32)[None], placement)[0]
    assert found == pytest.approx(np.multiply(fractions, [width, height] * 2), abs=0.01)


def test_boxes_in_the_padding_are_clipped_to_the_picture():
    placement = place(Recipe(height=64, width=64), 100, 200)
    assert to_source(np.float32([[-9, 0, 70, 64]]), placement).tolist() == [[0, 0, 200, 100]]
