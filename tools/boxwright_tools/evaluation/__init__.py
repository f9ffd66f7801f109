"""A model's accuracy on annotated pictures."""

from boxwright_tools.evaluation.average_precision import (
    SCORE_THRESHOLD,
    Annotations,
    Scores,
    match_and_report,
    match_categories,
    read_annotations,
    score,
)

__all__ = [
    "SCORE_THRESHOLD",
    "Annotations",
    "Scores",
    "match_and_report",
    "match_categories",
    "read_annotations",
    "score",
]
