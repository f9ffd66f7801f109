"""The fronts: Triton's models, which check requests, hand them to the runner and build responses."""
