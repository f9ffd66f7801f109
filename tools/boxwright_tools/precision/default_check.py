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
# With fewer, one tie that rounds the other way would fail a sound model.
_FEWEST_OBJECTS = 3
_ADVICE = "--check-images DIR compares its detections with FP32's on your own pictures"


def survey_pictures(manifest: Manifest) -> list[Pixels]:
    """Our photos in one picture, then made-up ones that reach larger values."""
    model = manifest.model
    if not isinstance(model, Detector):
        return []
    return [collage(), *samples.made_up_pictures(model.recipe.height, model.recipe.width)]


def check_half(fp32: Prepared, half: Prepared, pictures: Sequence[Pixels], compare: bool) -> str:
    """Raises if FP16 overflows, or finds other objects in the photos. Returns what the check is worth."""
    (reference,), (run,) = (cpu_inference.run_all(model, pictures[:1]) for model in (fp32, for_cpu(half)))
    if names := _not_finite(run) - _not_finite(reference):
        raise BoxwrightError(
            f"in FP16, {min(names)!r} holds infinities or NaNs: use --precision fp32, or --keep-fp32 PATTERN"
        )
    little = "FP16 was only checked for overflow, which says little about accuracy"
    if not pictures:
        return little
    before, after = (_found(each, fp32.manifest.detector) for each in (reference, run))
    count = agreement.confident_count(before)
    if not compare or count < _FEWEST_OBJECTS:
        return f"{little}; {_ADVICE}"
    if (loss := agreement.disagreement([(before, after)])) > _BUDGET:
        raise BoxwrightError(
            f"in FP16 the model loses {loss:.2f} of agreement with FP32 on the trial photos, and the budget "
            f"is {_BUDGET}: use --precision fp32, or give --check-images DIR so that the sensitive layers "
            "can be found; --skip-checks builds it all the same"
        )
    return (
        f"FP16 agrees with FP32 to {1 - loss:.3f} on {count} objects in the trial photos, "
        f"which says little about accuracy on others; {_ADVICE}"
    )


def _not_finite(run: Arrays) -> set[str]:
    return {
        name for name, values in run.items() if values.dtype.kind == "f" and not np.isfinite(values).all()
    }


def _found(run: Arrays, detector: Detector) -> Found:
    """In network pixels."""
    rows = run[CANDIDATES][0]
    rows = rows[select(rows, Thresholds(agreement.FAINTEST), detector.nms)]
    size = (detector.recipe.height, detector.recipe.width)
    return Found(rows[:, :4], rows[:, 4], rows[:, 5].astype(np.int32), size)
