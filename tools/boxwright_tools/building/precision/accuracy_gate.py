"""Compares a reduced-precision model with its FP32 self, detection by detection."""

from collections.abc import Sequence

from boxwright.pipeline.source_pixels import Found
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.precision import agreement
from boxwright_tools.building.precision.checkset import CheckSet
from boxwright_tools.building.precision.options import PrecisionOptions
from boxwright_tools.datasets import sample_pictures
from boxwright_tools.repository.prepared_model import Prepared

# For FP16, then for INT8 and FP8. docs/validation.md has the measurements behind them.
_AP_BUDGETS = (0.003, 0.01)
_AGREEMENT_BUDGETS = (0.03, 0.15)

FEWEST_DETECTIONS = 10
_LEAST_AP = 0.02
_TRIAL_IMAGES = 8


class AccuracyGate:
    """Measures how much accuracy a model loses against FP32, which is run once when the gate is made."""

    def __init__(self, fp32: Prepared, checkset: CheckSet, options: PrecisionOptions) -> None:
        self._checkset = checkset
        detector = fp32.manifest.detector
        self._detector, self._task, self._classifies = detector, detector.task, detector.classifies
        self.measure = "AP" if checkset.annotations else "agreement with FP32"
        default = (_AP_BUDGETS if checkset.annotations else _AGREEMENT_BUDGETS)[options.quantises]
        self.budget = default if options.max_loss is None else options.max_loss
        self._reference = checkset.detect(fp32, "running FP32")
        self._reference_aps = self._aps(self._reference) if checkset.annotations else []
        self._require_findings()

    def loss(self, candidate: Prepared, doing: str) -> float:
        """The worst of the losses of boxes, masks, keypoints and oriented boxes."""
        results = self._checkset.detect(candidate, doing)
        if not self._checkset.annotations:
            return agreement.disagreement(zip(self._reference, results, strict=True), self._classifies)
        return max(
            before - after for before, after in zip(self._reference_aps, self._aps(results), strict=True)
        )

    def quick_loss(self, candidate: Prepared) -> float:
        """The disagreement on a few images with objects in them, which is enough to rank layers."""
        pairs = zip(self._checkset.images, self._reference, strict=True)
        busy = sample_pictures.spread([pair for pair in pairs if self._count(pair[1])], _TRIAL_IMAGES)
        results = CheckSet([path for path, _ in busy]).detect(candidate)
        return agreement.disagreement(
            zip((found for _, found in busy), results, strict=True), self._classifies
        )

    def describe(self, loss: float) -> str:
        images = len(self._checkset.images)
        return f"loses {loss:.4f} of {self.measure} on {images} images, and the budget is {self.budget:g}"

    def _aps(self, results: Sequence[Found]) -> list[float]:
        scores = self._checkset.score(results, self._detector)
        if not {"pose": scores.keypoints, "oriented": scores.oriented}.get(self._task, scores.box):
            raise BoxwrightError(
                f"these annotations have only boxes, which is too little for the task {self._task}: "
                "leave out --annotations to compare it with FP32"
            )
        return [kind.ap for kind in scores if kind]

    def _count(self, found: Found) -> int:
        return agreement.confident_count(found, self._classifies)

    def _require_findings(self) -> None:
        count = sum(map(self._count, self._reference))
        if count < FEWEST_DETECTIONS:
            raise BoxwrightError(
                f"in FP32 the model finds only {count} objects in these {len(self._reference)} images, "
                f"so a check on them proves nothing: give images with at least {FEWEST_DETECTIONS}"
            )
        if self._reference_aps and self._reference_aps[0] < _LEAST_AP:
            raise BoxwrightError(
                f"in FP32 the model's AP is only {self._reference_aps[0]:.4f}, which proves nothing: "
                "see that the annotations and labels belong to these images and this model"
            )
