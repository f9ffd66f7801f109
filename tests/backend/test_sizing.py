"""The lanes that a runner chooses, and what `doctor` says of them."""

import os

import pytest

from boxwright.manifest import Limits, Serving
from boxwright.sizing import MIB, Footprint, gpu_lanes
from boxwright_client.errors import BoxwrightError
from boxwright_tools.server.memory_needs import judge

NANO = Footprint(shared_bytes=100 * MIB, slot_bytes=10 * MIB)
LARGE = Footprint(shared_bytes=300 * MIB, slot_bytes=100 * MIB)


def serving(**settings):
    """Each lane's decoding takes 150 MiB."""
    return Serving(device="gpu", limits=Limits(decode_budget_bytes=100 * MIB), **settings)


@pytest.fixture(autouse=True)
def sixteen_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16))


@pytest.mark.parametrize(
    ("settings", "footprint", "free_mib", "expected"),
    [
        ({}, NANO, 80_000, (4, 16)),
        ({}, LARGE, 80_000, (2, 16)),
        ({"max_batch": 4, "target": "jetson"}, NANO, 80_000, (1, 4)),
        ({}, NANO, 1340, (4, 16)),
        ({}, NANO, 1339, (3, 16)),
        ({}, NANO, 409, (1, 8)),
        ({}, NANO, 260, (1, 1)),
        ({"lanes": 6}, NANO, 80_000, (6, 16)),
        ({"lanes": 2}, NANO, 500, (2, 4)),
        ({"lane_batch": 32}, NANO, 600, (1, 32)),
    ],
)
def test_lanes_shrink_to_fit_except_in_what_the_user_chose(settings, footprint, free_mib, expected):
    assert gpu_lanes(serving(**settings), footprint, free_mib * MIB) == expected


def test_few_cores_get_few_lanes(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(2))
    assert gpu_lanes(serving(), NANO, 80_000 * MIB) == (2, 16)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({}, "260 MiB .* 259 MiB"), ({"lane_batch": 32}, "570 MiB .* 259 MiB.*--max-batch")],
)
def test_a_model_that_cannot_fit_is_told_both_sizes(settings, message):
    with pytest.raises(BoxwrightError, match=message):
        gpu_lanes(serving(**settings), NANO, 259 * MIB)


def test_doctor_warns_of_smaller_batches_with_both_sizes():
    assert judge("m", serving(), NANO, 2000 * MIB) == (
        ("ok", "m runs 4 x 16 images at once in up to 1340 MiB"),
        1340 * MIB,
    )
    (level, text), taken = judge("m", serving(), NANO, 400 * MIB)
    assert (level, taken) == ("warning", 330 * MIB)
    assert all(words in text for words in ("1 x 8", "1340 MiB", "400 MiB"))
