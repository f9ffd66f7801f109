"""Tries a reading of an export on real pictures, because shapes alone do not tell what a graph means."""
