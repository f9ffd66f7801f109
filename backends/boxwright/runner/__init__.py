"""The process that does all of a model's work on one device, and the fronts' way to it."""
