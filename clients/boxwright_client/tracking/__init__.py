"""Follows objects from frame to frame by their motion."""

from boxwright_client.tracking.thresholds import TrackingThresholds
from boxwright_client.tracking.tracker import Tracker

__all__ = ["Tracker", "TrackingThresholds"]
