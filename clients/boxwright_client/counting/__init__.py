"""Counts tracked objects as they cross lines and visit zones."""

from boxwright_client.counting.boxes import foot
from boxwright_client.counting.counter import TrackCounter
from boxwright_client.counting.events import Event
from boxwright_client.counting.monitor import CameraState, Monitor, Observation
from boxwright_client.counting.shapes import Line, Places, Zone

__all__ = ["CameraState", "Event", "Line", "Monitor", "Observation", "Places", "TrackCounter", "Zone", "foot"]
