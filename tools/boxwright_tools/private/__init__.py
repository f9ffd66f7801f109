"""Serves a model's file for one command or program, with no server to start."""
