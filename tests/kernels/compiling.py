"""Build a Triton kernel for a GPU that need not be present, and read what it would use."""

import re
import subprocess

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ablations.kernels.backends.triton_launch import launch_settings

POINTER_TYPES = {
    **dict.fromkeys(["log_sums", "row_means"], "fp32"),
    **dict.fromkeys(["indices", "sizes", "counts", "readers", "bounds"], "i32"),
}


def build(kernel, *, slots, width, dtype, capability):
    constants = launch_settings(kernel, slots, width, hopper=capability == 90)
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages")}
    signature, aligned = {}, {}
    for position, name in enumerate(kernel.arg_names):
        if name.endswith("_pointer"):
            signature[name] = "*" + POINTER_TYPES.get(name.removesuffix("_pointer"), dtype)
            aligned[(position,)] = [["tt.divisibility", 16]]
        else:
            signature[name] = "constexpr" if name in constants else "i32"
    source = ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)


def resources(compiled, folder):
    """Registers (REG) and bytes spilled (STACK) for each thread, among others."""
    cubin = folder / "kernel.cubin"
    cubin.write_bytes(compiled.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {name: int(amount) for name, amount in re.findall(r"(\w+):(\d+)", report)}
