"""Follows objects from frame to frame by their motion."""

from boxwright_client.tracking.tracker import Tracker, TrackingThresholds

__all__ = ["Tracker", "TrackingThresholds"]
