"""CUDA IPC fails on WSL2. It cannot be tried without a GPU, so this reads what the backend asks of CUDA."""

import ast

from tests.support.programs import CHECKOUT


def test_the_backend_shares_no_gpu_memory_between_processes():
    trees = (ast.parse(path.read_bytes()) for path in (CHECKOUT / "backends").rglob("*.py"))
    nodes = [node for tree in trees for node in ast.walk(tree)]
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    names |= {node.name for node in nodes if isinstance(node, ast.alias)}
    cuda_names = {name for name in names if name.lower().startswith("cu")}
    assert "cuInit" in cuda_names
    assert [name for name in cuda_names if "ipc" in name.lower() or "Shareable" in name] == []
