"""`build` confirms a trained checkpoint's anchors, or asks for them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.maskrcnn import prepare_checkpoint

SIZES, RATIOS = np.array([32, 64, 128, 256, 512]), np.array([0.5, 1, 2])
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def with_other_anchors(weights, scale, ratios):
    """The same model for other anchors: its offsets are changed so that it gives the same proposals."""
    taller = np.sqrt(ratios / RATIOS)
    sides = torch.tensor(scale * np.stack([1 / taller, taller], axis=1), dtype=torch.float32)
    factors = torch.cat([1 / sides, torch.ones(3, 2)], 1).ravel()
    shifts = torch.cat([torch.zeros(3, 2), -sides.log()], 1).ravel()
    weight, bias = (f"rpn.head.bbox_pred.{name}" for name in ("weight", "bias"))
    return weights | {
        weight: weights[weight] * factors[:, None, None, None],
        bias: weights[bias] * factors + shifts,
    }


def test_the_usual_anchors_are_confirmed(shapes, options, capsys):
    prepare_checkpoint(shapes / "shapes.pth", options)

    assert "Confirmed its anchors" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("scale", "ratios"),
    [
        (0.25, RATIOS),
        (0.5, RATIOS),
        (0.75, RATIOS),
        (1.5, RATIOS),
        (2, RATIOS),
        (1, (0.25, 1, 4)),
        (1, (1, 2, 3)),
    ],
)
def test_other_anchors_are_asked_for_and_then_confirmed(scale, ratios, shapes, options, tmp_path, capsys):
    weights = torch.load(shapes / "shapes.pth", weights_only=True)
    torch.save(with_other_anchors(weights, scale, np.array(ratios)), tmp_path / "other.pth")

    with pytest.raises(
        BoxwrightError, match=r"does not record its anchors.*\n--anchor-sizes .* --anchor-ratios"
    ):
        prepare_checkpoint(tmp_path / "other.pth", options)
    stated = replace(options, anchor_sizes=tuple(scale * SIZES), anchor_ratios=tuple(ratios))
    prepare_checkpoint(tmp_path / "other.pth", stated)

    assert "Confirmed its anchors" in capsys.readouterr().err


def test_anchors_that_are_given_and_plainly_wrong_are_refused(shapes, options):
    with pytest.raises(BoxwrightError, match="2 times as wide and 2 times as high"):
        prepare_checkpoint(shapes / "shapes.pth", replace(options, anchor_sizes=tuple(SIZES / 2)))
