"""Prints, as JSON, the public names of the TensorRT bindings in the given extension module file."""

import importlib.util
import json
import sys
from pathlib import Path

file = Path(sys.argv[1])
module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(file.stem, file))
module.__spec__.loader.exec_module(module)
names = set(dir(module))
for name, value in vars(module).items():
    if isinstance(value, type):
        names.update(f"{name}.{member}" for member in dir(value))
# The package's __init__.py adds these.
names.update(f"Logger.{severity}" for severity in module.ILogger.Severity.__members__)
names.update(name for name in ("nptype", "__version__") if name in file.with_name("__init__.py").read_text())
print(json.dumps(sorted(names)))
