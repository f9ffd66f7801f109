"""Folders of pictures, and their annotations."""
