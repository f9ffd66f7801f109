"""Every TensorRT name in the backend exists in the real bindings of each TensorRT that we support.

Full TensorRT cannot run without a GPU, but its bindings can be read. Install each version to check with
`pip install --no-deps --target .venv/tensorrt-bindings/NAME tensorrt-cu13-bindings==VERSION`.
"""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import boxwright.cuda

BINDINGS = [
    file
    for folder in (Path(sysconfig.get_path("platlib")), *Path(sys.prefix).glob("tensorrt-bindings/*"))
    for file in folder.glob("tensorrt*_bindings/tensorrt*.so")
]

# The class of each variable or attribute that holds a TensorRT object, in the files that use TensorRT.
CLASSES = {
    "trt": "",
    "_trt": "",
    "load_tensorrt()": "",
    "builder": "Builder",
    "config": "IBuilderConfig",
    "_config": "IRuntimeConfig",
    "context": "IExecutionContext",
    "_context": "IExecutionContext",
    "engine": "ICudaEngine",
    "_kernels": "IRuntimeCache",
    "layer": "ILayer",
    "network": "INetworkDefinition",
    "parser": "OnnxParser",
    "profile": "IOptimizationProfile",
    "registry": "IPluginRegistry",
    "runtime": "Runtime",
    "timings": "ITimingCache",
}
FILES = [f"engines/{name}.py" for name in ("tensorrt_api", "plans", "execution", "network")]
# Used only behind a check of which TensorRT this is.
ONLY_RTX = re.compile(r"IRuntimeC|create_runtime_config|SpecializationStrategy|(?i:compute_?capabilit)")
ONLY_TENSORRT_10 = re.compile(r"BuilderFlag\.(FP16|OBEY)|ILayer\.(precision|set_output_type)")


def used_names():
    names = set()
    for file in FILES:
        for node in ast.walk(ast.parse((Path(boxwright.cuda.__file__).parent / file).read_text())):
            if isinstance(node, ast.Attribute):
                *_, outer, owner = ["", *ast.unparse(node.value).split(".")]
                if CLASSES.get(outer) == "" and owner[0].isupper():
                    names.add(f"{owner}.{node.attr}")
                elif owner in CLASSES and outer != "manifest":
                    names.add(f"{CLASSES[owner]}.{node.attr}".lstrip("."))
    return names


def real_names(bindings, folder):
    """Listing names calls nothing in TensorRT's libraries, so empty ones are enough to load the bindings."""
    symbols = subprocess.check_output(["nm", "--dynamic", "--undefined-only", bindings], text=True)
    wanted = re.findall(r" U ((?:create|get|init|set)[A-Z]\w+)$", symbols, re.MULTILINE)
    (folder / "empty.c").write_text("".join(f"int {name}(void) {{ return 0; }}\n" for name in wanted))
    for library in set(re.findall(rb"lib(?:nv|tensorrt_)\w+\.so\.\d+", bindings.read_bytes())):
        subprocess.run(["cc", "-shared", "-o", library, "empty.c"], cwd=folder, check=True)
    command = [sys.executable, Path(__file__).with_name("list_tensorrt_names.py"), bindings]
    environment = {**os.environ, "LD_LIBRARY_PATH": str(folder)}
    return set(json.loads(subprocess.check_output(command, env=environment)))


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("bindings", BINDINGS, ids=lambda file: f"{file.stem}-{file.parents[1].name}")
def test_every_name_that_we_use_exists(bindings, tmp_path):
    used, real = used_names(), real_names(bindings, tmp_path)
    assert {"Builder.build_serialized_network", "IExecutionContext.execute_async_v3", "Logger.ERROR"} < used
    missing = used - real
    if bindings.stem != "tensorrt_rtx":
        missing = {name for name in missing if not ONLY_RTX.search(name)}
    if "BuilderFlag.FP16" not in real:
        missing = {name for name in missing if not ONLY_TENSORRT_10.search(name)}
    assert not missing
