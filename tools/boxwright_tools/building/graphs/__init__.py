"""Reading, running and rewriting ONNX graphs. Nothing here knows a detector family."""
