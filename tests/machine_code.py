"""Reads the machine code that Triton and nvcc generate. As a script it compiles Triton's kernels.

It runs in its own process, since Triton cannot compile while its interpreter is on.
"""

import json
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace


def cuobjdump(*arguments):
    tool = Path(find_spec("triton").origin).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
    path = {"PATH": str(tool.parent)}  # where it looks for nvdisasm
    return subprocess.check_output([tool, *arguments], text=True, env=path)


def describe(binary, *selection):
    """For each kernel: its 128-bit loads and stores, and its accesses to spilled registers."""
    listing = cuobjdump("-sass", *selection, binary)
    kernels = {}
    for section in listing.split("Function : ")[1:]:
        patterns = {"loads": r"LDG\S*\.128", "stores": r"STG\S*\.128", "spills": r"\b(?:LDL|STL)\b"}
        counts = {name: len(re.findall(pattern, section)) for name, pattern in patterns.items()}
        kernels[section.split()[0]] = counts
    return kernels


def triton_variants():
    """Every rule and mode in float32, and in the other dtypes the sums and the widest rule."""
    from acss_kernels.backends.pointers import Kernel
    from acss_kernels.backends.triton import specialize
    from acss_kernels.table import DTYPES, PROBE, UPDATE, Launch

    from acss_kernels.rules import RULES

    for index, dtype in enumerate(DTYPES):
        yield f"sums {dtype}", *specialize(Launch(), Kernel(index, 0, 1, True, False), False)
        for name in RULES if index == 0 else ["adam"]:
            for mode in (UPDATE, PROBE):
                launch, kernel = Launch(RULES[name].index, mode), Kernel(index, 0, 1, False, True)
                yield f"{name} {dtype} mode {mode}", *specialize(launch, kernel, False)


def compile_triton(architecture):
    """Through the JIT's own argument handling, as a launch would, with a driver that has no GPU."""
    import torch
    from acss_kernels.backends.triton import COMPILE_OPTIONS
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
    )
    image, kernels = torch.zeros(2, dtype=torch.int64), {}
    for name, function, constants in triton_variants():
        compiled = function.warmup(image, 1, grid=(1,), **constants, **COMPILE_OPTIONS)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(compiled.asm["cubin"])
            (kernels[name],) = describe(file.name).values()
    return kernels


if __name__ == "__main__":
    print(json.dumps(compile_triton(int(sys.argv[1]))))
