import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from boxwright_client import InvalidInputError
from boxwright_client.class_filter import class_ids, format_classes, parse_classes


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("person,car=0.6", {"person": None, "car": 0.6}),
        (" traffic light , car = .5, ", {"traffic light": None, "car": 0.5}),
        ('"tench, Tinca tinca"=0, "a=b" ,5" nail', {"tench, Tinca tinca": 0, "a=b": None, '5" nail': None}),
        ("行人,行人", {"行人": None}),
    ],
)
def test_classes_are_read_as_people_type_them(text, meaning):
    assert parse_classes(text) == meaning


@settings(derandomize=True, max_examples=200)
@given(st.dictionaries(st.text(' ,="a\\\n'), st.none() | st.floats(0, 1), min_size=1))
def test_any_label_can_be_named(scores):
    assert parse_classes(format_classes(scores)) == scores


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" , ", "names no label"),
        ("car=60", "'car' must be from 0 to 1, not '60'"),
        ("car=nan", "from 0 to 1"),
        ("size=large", "in double quotes"),
        ("car=0.1,car=0.2", "two different thresholds"),
        pytest.param("a," * 50_001, "the limit is 100,000", id="long"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(InvalidInputError, match=message):
        parse_classes(text)


@pytest.mark.parametrize(("name", "nearest"), [("Persn", "person"), ("tench", '"tench, Tinca tinca"')])
def test_an_unknown_label_is_refused_with_the_nearest(name, nearest):
    with pytest.raises(InvalidInputError, match=f"no label '{name}'; the nearest are {nearest}"):
        class_ids([name], ["bench", "car", "person", "tench, Tinca tinca"])
