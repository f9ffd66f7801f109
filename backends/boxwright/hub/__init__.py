"""One process that does the device's work for all of a fused model's workers. See docs/architecture.md."""
