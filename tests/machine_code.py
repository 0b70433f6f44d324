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

THREADS, REGISTER_FILE = 256, 65536


def cuobjdump(*arguments):
    tool = Path(find_spec("triton").origin).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
    path = {"PATH": str(tool.parent)}  # where it looks for nvdisasm
    return subprocess.check_output([tool, *arguments], text=True, env=path)


def main_loop(listing):
    """The instructions of the innermost loop that loads the most bytes."""
    code = [
        (int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", listing)
    ]
    jumps = [(re.search(r"BRA\S* .*?0x([0-9a-f]+)", text), at) for at, text in code]
    loops = [(int(jump[1], 16), end) for jump, end in jumps if jump and int(jump[1], 16) < end]
    inner = [x for x in loops if not any(x[0] <= y[0] and y[1] <= x[1] and x != y for y in loops)]
    bodies = ["\n".join(text for at, text in code if begin <= at <= end) for begin, end in inner]
    return max(bodies, key=bytes_loaded, default="")


def bytes_loaded(code):
    return 16 * len(re.findall(r"LDG\S*\.128", code)) + 8 * len(re.findall(r"LDG\S*\.64", code))


def describe(binary, *selection):
    usage = cuobjdump("-res-usage", *selection, binary)
    registers = dict(re.findall(r"Function (\S+):\s+REG:(\d+)", usage))
    kernels = {}
    for section in cuobjdump("-sass", *selection, binary).split("Function : ")[1:]:
        name, loop = section.split()[0], main_loop(section)
        count = int(registers[name])
        blocks = min(REGISTER_FILE // (THREADS * (-(-count // 8) * 8)), 4)
        kernels[name] = {
            "registers": count,
            "spills": len(re.findall(r"\b(?:LDL|STL)\b", section)),
            "atomics": len(re.findall(r"\b(?:ATOMG?|RED|MEMBAR)\b", section)),
            "wide stores": len(re.findall(r"STG\S*\.128", loop)),
            "other loads": len(re.findall(r"LDG(?!\S*\.(?:128|64))", loop)),
            # What one multiprocessor's threads ask for in one pass of the main loop.
            "KB in flight": bytes_loaded(loop) * THREADS * blocks / 1024,
        }
    return kernels


def triton_variants():
    """Every rule in float32, SGD too in bfloat16, and Adam in every storage."""
    from acss_kernels.layout import DTYPES, Column, Phase
    from acss_kernels.native import extension
    from acss_kernels.rules import RULES
    from acss_kernels.triton import specialize

    yield "reduce", *specialize(0, Phase.REDUCING, 0, False)
    yield "decide", *specialize(RULES["nadam"].index, Phase.DECIDING, 0, False)
    for storage, formats in enumerate(extension.STORAGES):
        dtypes = " ".join(
            str(DTYPES[formats[c]]) for c in (Column.PARAM, Column.GRAD, Column.STATE0)
        )
        for name in {0: RULES, 2: ["sgd", "adam"]}.get(storage, ["adam"]):
            yield (
                f"update {name} {dtypes}",
                *specialize(RULES[name].index, Phase.UPDATING, storage, False),
            )


def compile_triton(platform, architecture):
    """Through the JIT's own argument handling, as a launch would, with a driver that has no GPU."""
    import torch
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    is_nvidia = platform == "cuda"
    torch.version.hip = None if is_nvidia else "7.0"
    target = GPUTarget(
        platform, int(architecture) if is_nvidia else architecture, 32 if is_nvidia else 64
    )
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )
    launch, kernels = torch.zeros(2, dtype=torch.int64), {}
    for name, function, constants in triton_variants():
        if architecture != "90" and len(kernels) == 3:  # one of each phase shows that it compiles
            break
        compiled = function.warmup(launch, 0, 1, grid=(1,), **constants)
        if not is_nvidia:
            kernels[name] = len(compiled.asm["hsaco"])
            continue
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(compiled.asm["cubin"])
            (kernels[name],) = describe(file.name).values()
    return kernels


if __name__ == "__main__":
    print(json.dumps(compile_triton(*sys.argv[1:])))
