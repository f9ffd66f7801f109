"""A model's accuracy on annotated pictures."""

from boxwright_tools.datasets.coco import Annotations, read_annotations
from boxwright_tools.evaluation.average_precision import SCORE_THRESHOLD, Scores, score
from boxwright_tools.evaluation.label_matching import match_and_report, match_categories

__all__ = [
    "SCORE_THRESHOLD",
    "Annotations",
    "Scores",
    "match_and_report",
    "match_categories",
    "read_annotations",
    "score",
]
