"""Brings pictures onto the GPU."""
