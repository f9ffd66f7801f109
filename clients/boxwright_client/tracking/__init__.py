"""Follows objects from frame to frame by their motion."""

from boxwright_client.tracking.tracker import WEAK_SCORE, Tracker, TrackingThresholds

__all__ = ["WEAK_SCORE", "Tracker", "TrackingThresholds"]
