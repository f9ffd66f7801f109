"""Counts tracked objects as they cross lines and visit zones."""

from boxwright_client.counting.counter import Event, TrackCounter
from boxwright_client.counting.objects import foot
from boxwright_client.counting.shapes import Line, Zone

__all__ = ["Event", "Line", "TrackCounter", "Zone", "foot"]
