"""Load a served model with perf_analyzer, and search for its best settings."""
