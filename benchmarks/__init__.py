"""The benchmarks behind docs/speed.md. Run `python -m benchmarks --help` in the checkout."""
