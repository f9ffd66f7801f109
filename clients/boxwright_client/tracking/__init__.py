"""Follows objects from frame to frame by their motion."""

from boxwright_client.tracking.tracker import Tracker
from boxwright_client.tracking.weak import TrackingThresholds

__all__ = ["Tracker", "TrackingThresholds"]
