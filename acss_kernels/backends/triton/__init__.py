"""The Triton kernels, on the tensors' device and its current stream."""

from typing import Any

import torch

from acss_kernels.backends.pointers import Kernel, gpu_kernels
from acss_kernels.backends.triton import rules
from acss_kernels.backends.triton.apply import apply_kernel
from acss_kernels.backends.triton.sums import sums_kernel
from acss_kernels.native import extension
from acss_kernels.rules import RULES
from acss_kernels.table import DTYPES, UPDATE, Launch, Operands

# Fixed rather than autotuned: a trial run would update the live weights.
COMPILE_OPTIONS = {"num_warps": 8, "enable_fp_fusion": True}
_THREADS = 32 * COMPILE_OPTIONS["num_warps"]


def specialize(launch: Launch, kernel: Kernel, interpreted: bool) -> tuple[Any, dict[str, Any]]:
    """The Triton function and its compile-time arguments."""
    # One 16-byte access per thread and operand. The interpreter's cost is per block instead.
    block = _THREADS * 16 // DTYPES[kernel.dtype].itemsize
    constants = {"DTYPE": kernel.dtype, "BLOCK": 4096 if interpreted else block}
    if kernel.sums:
        return sums_kernel, constants
    name = extension.RULES[launch.rule]
    return apply_kernel, constants | {
        "PREPARE": getattr(rules, f"prepare_{name}"),
        "DIRECTION": getattr(rules, name),
        "STATES": len(RULES[name].slots),
        "UPDATES": launch.mode == UPDATE,
    }


def run(
    operands: Operands, table: Any, launch: Launch, device: torch.device, sums: bool, apply: bool
) -> None:
    for image, kernel in gpu_kernels(table, launch, device, sums, apply, can_fuse=False):
        function, constants = specialize(launch, kernel, interpreted=image.is_cpu)
        grid = (kernel.end_chunk - kernel.first_chunk,)
        function[grid](image, kernel.first_chunk, **constants, **COMPILE_OPTIONS)
