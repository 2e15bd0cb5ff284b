"""The adapter, against the source of the real packages. They cannot be imported without a GPU."""

import ast
from pathlib import Path
from zipfile import ZipFile

import pytest

from tests.kernels.test_vsa import HOMES

WHEELS = sorted((Path(__file__).parents[2] / "build/vsa").glob("*.whl"))


@pytest.mark.skipif(not WHEELS, reason="needs `make vsa-wheels`")
@pytest.mark.parametrize("wheel", WHEELS, ids=lambda wheel: "-".join(wheel.name.split("-")[:2]))
def test_the_function_is_where_the_adapter_looks_and_takes_its_call(wheel):
    file, name = HOMES[package := wheel.name.partition("-")[0]]  # where the adapter finds its stand-in
    with ZipFile(wheel) as archive:
        tree = ast.parse(archive.read(f"{package}/{file}"))
    (function,) = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == name)
    arguments = [argument.arg.removesuffix("_padded") for argument in function.args.args]
    assert arguments == ["q", "k", "v", "block_map", "variable_block_sizes"]
    assert ast.unparse(function.returns) == "Tuple[torch.Tensor, torch.Tensor]"
