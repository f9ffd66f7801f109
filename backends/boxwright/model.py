"""The file that Triton loads. It imports this as a bare `model`, so the code lives in the package."""

from boxwright.serving.adapter import TritonPythonModel

__all__ = ["TritonPythonModel"]
