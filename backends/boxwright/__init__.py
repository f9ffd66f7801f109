"""The Triton backend."""

import os

# ONNX Runtime reads this on import. A server should not report to a third party unasked.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
