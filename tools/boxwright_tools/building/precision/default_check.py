"""The check of an FP16 model for which the user gave no images."""

from collections.abc import Sequence

import numpy as np

from boxwright.answers import answer_tensors
from boxwright.cpu.network import Arrays
from boxwright.cpu.select import select
from boxwright.manifest import CANDIDATE_COLUMNS, CANDIDATES, Detector, Manifest
from boxwright.photos import PHOTO_FILES
from boxwright.photos.lettering import text_pictures
from boxwright.pipeline.source_pixels import Found, field_values
from boxwright_client.errors import BoxwrightError
from boxwright_client.pixel_values import Pixels
from boxwright_tools.building.precision import agreement, cpu_inference
from boxwright_tools.building.precision.conversion import for_cpu
from boxwright_tools.datasets.sample_pictures import collage, trial_photos
from boxwright_tools.repository.prepared_model import Prepared

# Larger than the budget on the user's images, because among few objects one changed box counts for much.
_BUDGET = 0.15
# With fewer, one tie that rounds the other way would fail a sound model.
_FEWEST_OBJECTS = 3
_ADVICE = "--check-images DIR compares its detections with FP32's on your own pictures"


def survey_pictures(manifest: Manifest) -> list[Pixels]:
    """Our photos, joined into one for a detector, and made-up pictures that cause larger values."""
    model = manifest.model
    if not isinstance(model, Detector):
        return []
    photos = text_pictures() if model.task == "text" else trial_photos() if model.classifies else [collage()]
    return [*photos, *made_up_pictures(model.recipe.height, model.recipe.width)]


def made_up_pictures(height: int, width: int) -> list[Pixels]:
    """Saturated blocks, large and small, to excite a network strongly. One picture needs padding."""
    random = np.random.default_rng(0)

    def blocks(side: int, rows: int) -> Pixels:
        colours = random.integers(0, 2, (rows // side + 1, width // side + 1, 3), np.uint8) * np.uint8(255)
        return np.ascontiguousarray(colours.repeat(side, 0).repeat(side, 1)[:rows, :width])

    return [blocks(max(1, width // 8), max(1, height // 2)), blocks(4, height)]


def check_half(fp32: Prepared, half: Prepared, pictures: Sequence[Pixels], compare: bool) -> str:
    """Raises if FP16 overflows, or finds other objects in the photos. Returns a note for the user."""
    model = fp32.manifest.model
    classifies = isinstance(model, Detector) and model.classifies
    photos = pictures[: len(PHOTO_FILES) if classifies else 1]
    shapes = range(1 + len(fp32.constants))
    references, runs = (
        [run for shape in shapes for run in cpu_inference.run_all(each, photos, shape)]
        for each in (fp32, for_cpu(half))
    )
    if names := _not_finite(runs) - _not_finite(references):
        raise BoxwrightError(
            f"in FP16, {min(names)!r} holds infinities or NaNs: use --precision fp32, or --keep-fp32 PATTERN"
        )
    little = "FP16 was only checked for overflow, which says little about accuracy"
    if not pictures:
        return little
    before, after = ([_found(run, fp32.manifest.detector) for run in each] for each in (references, runs))
    count = sum(agreement.confident_count(found, classifies) for found in before[: len(photos)])
    if not compare or count < _FEWEST_OBJECTS:
        return f"{little}; {_ADVICE}"
    if (loss := agreement.disagreement(zip(before, after, strict=True), classifies)) > _BUDGET:
        raise BoxwrightError(
            f"in FP16 the model loses {loss:.2f} of agreement with FP32 on the trial photos, and the budget "
            f"is {_BUDGET}: use --precision fp32, or give --check-images DIR so that the sensitive layers "
            "can be found; --skip-checks builds it all the same"
        )
    return (
        f"FP16 agrees with FP32 to {1 - loss:.3f} on {count} objects in the trial photos, "
        f"which says little about accuracy on others; {_ADVICE}"
    )


def _not_finite(runs: Sequence[Arrays]) -> set[str]:
    return {
        name
        for run in runs
        for name, values in run.items()
        if values.dtype.kind == "f" and not np.isfinite(values).all()
    }


def _found(run: Arrays, detector: Detector) -> Found:
    """The detections in one run's candidates, in network pixels."""
    rows = run[CANDIDATES][0]
    chosen = select(rows, agreement.thresholds(detector.classifies), detector.nms, detector.oriented_column)
    kept = np.insert(rows[chosen], CANDIDATE_COLUMNS, chosen, axis=1)
    size = (detector.recipe.height, detector.recipe.width)
    fields = {field.output: values for field, values in field_values(kept, detector.fields)}
    fields.update(answer_tensors(detector.served_answers, kept))
    return Found(kept[:, :4], kept[:, 4], kept[:, 5].astype(np.int32), size, fields=fields)
