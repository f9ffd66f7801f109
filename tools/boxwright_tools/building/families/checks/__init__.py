"""Tries a reading of an export on real pictures, because shapes alone do not tell what a graph means."""

from boxwright_tools.building.families.checks.trial import Outcome, Trial

__all__ = ["Outcome", "Trial"]
