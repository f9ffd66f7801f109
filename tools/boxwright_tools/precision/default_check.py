"""The check of an FP16 model for which the user gave no images."""

from collections.abc import Sequence

import numpy as np

from boxwright.cpu.network import Arrays
from boxwright.cpu.select import select
from boxwright.manifest import CANDIDATES, Detector, Manifest
from boxwright.pictures import Pixels
from boxwright.pipeline import Found
from boxwright_client.contract import Thresholds
from boxwright_client.errors import BoxwrightError
from boxwright_tools.datasets.trial_photos import collage
from boxwright_tools.precision import agreement, cpu_inference, samples
from boxwright_tools.precision.conversion import for_cpu
from boxwright_tools.prepared import Prepared

# Wider than the budget for the user's images: among a few objects, one changed box weighs much.
_BUDGET = 0.15
_ADVICE = "--check-images DIR compares its detections with FP32's on your own pictures"


def survey_pictures(manifest: Manifest) -> list[Pixels]:
    """Our photos in one picture, then made-up ones that reach larger values."""
    model = manifest.model
    if not isinstance(model, Detector):
        return []
    return [collage(), *samples.made_up_pictures(model.recipe.height, model.recipe.width)]


def check_half(fp32: Prepared, half: Prepared, pictures: Sequence[Pixels], compare: bool) -> str:
    """Raises if FP16 overflows, or finds other objects in the photos. Returns what the check is worth."""
    runs = _runs(for_cpu(half), pictures[:2])
    if (names := _not_finite(runs)) and (names := names - _not_finite(_runs(fp32, pictures[:2]))):
        raise BoxwrightError(
            f"in FP16, {min(names)!r} holds infinities or NaNs: use --precision fp32, or --keep-fp32 PATTERN"
        )
    little = "FP16 was only checked for overflow, which says little about accuracy"
    if not pictures:
        return little
    if compare:
        reference, found = (
            _found(run, fp32.manifest.detector) for run in (_runs(fp32, pictures[:1])[0], runs[0])
        )
        loss, count = agreement.disagreement([(reference, found)]), agreement.confident_count(reference)
        if count and loss > _BUDGET:
            raise BoxwrightError(
                f"in FP16 the model loses {loss:.2f} of agreement with FP32 on the trial photos, and the "
                f"budget is {_BUDGET}: use --precision fp32, or give --check-images DIR so that the "
                "sensitive layers can be found; --skip-checks builds it all the same"
            )
        if count:
            return (
                f"FP16 agrees with FP32 to {1 - loss:.3f} on {count} objects in the trial photos, "
                f"which says little about accuracy on others; {_ADVICE}"
            )
    return f"{little}; {_ADVICE}"


def _runs(prepared: Prepared, pictures: Sequence[Pixels]) -> list[Arrays]:
    return list(cpu_inference.run_all(prepared, pictures))


def _not_finite(runs: Sequence[Arrays]) -> set[str]:
    floats = ((name, values) for run in runs for name, values in run.items() if values.dtype.kind == "f")
    return {name for name, values in floats if not np.isfinite(values).all()}


def _found(run: Arrays, detector: Detector) -> Found:
    """In network pixels."""
    rows = run[CANDIDATES][0]
    rows = rows[select(rows, Thresholds(agreement.FAINTEST), detector.nms)]
    size = (detector.recipe.height, detector.recipe.width)
    return Found(rows[:, :4], rows[:, 4], rows[:, 5].astype(np.int32), size)
