"""The Triton kernels: reduce, decide and update, as in csrc/cuda/kernels.cuh."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from acss_kernels.gpu import Kernel
from acss_kernels.layout import Column, Format, Phase, column_dtype, field_names
from acss_kernels.native import extension
from acss_kernels.triton import rules
from acss_kernels.triton.decide import decide_kernel
from acss_kernels.triton.layout import FINGERPRINT
from acss_kernels.triton.reduce import reduce_kernel
from acss_kernels.triton.update import update_kernel

# Fixed rather than autotuned, because a trial run would update the live weights.
_WARPS = 8
_THREADS = 32 * _WARPS


@cache
def specialize(rule: int, phase: int, storage: int, is_interpreted: bool) -> tuple[Any, Any]:
    """The Triton function, and its compile-time arguments and options."""
    name, _, state_names, _ = extension.RULES[rule]
    common = {"LAYOUT": FINGERPRINT, "num_warps": _WARPS, "enable_fp_fusion": True}
    if phase == Phase.DECIDING:
        return decide_kernel, common | {"PREPARE": getattr(rules, f"prepare_{name}")}
    # The interpreter's cost is per block, so it gets few and large ones.
    if phase == Phase.REDUCING:
        return reduce_kernel, common | {"PACKS": _THREADS * (4 if is_interpreted else 1)}
    formats, states = extension.STORAGES[storage], len(field_names(state_names))
    # 16 bytes a thread of the widest operand, and twice that where a rule has few operands.
    pack = 16 // max(column_dtype(storage, c).itemsize for c in (Column.GRAD, Column.STATE0))
    if is_coded := formats[Column.STATE0] == Format.INT8:
        pack = min(pack, 4)  # more would spill registers
    block = _THREADS * pack * (2 if states == 1 and pack < 8 else 1)
    is_single = formats[Column.PARAM] == formats[Column.STATE0] == Format.FLOAT32
    if name == "adam" and is_single and not torch.version.hip:
        common["maxnreg"] = 64  # so that four blocks fit on an SM; AMD's compiler lacks the option
    if is_coded and formats[Column.PARAM] == Format.FLOAT64 and not torch.version.hip:
        common["maxnreg"] = 192  # left to itself, Triton 3.6's assembler stops at 128 and spills
    return update_kernel, common | {
        "DIRECTION": getattr(rules, name),
        "STATES": min(states, extension.CODED_SLOTS) if is_coded else states,
        "SQUARES": extension.SQUARES[rule],
        "WEIGHT": formats[Column.PARAM],
        "GRAD": formats[Column.GRAD],
        "STATE": formats[Column.STATE0],
        "BLOCK": extension.GPU_CHUNK if is_interpreted else block,
    }


def launch_kernel(launch: Tensor, rule: int, kernel: Kernel, stream: int) -> None:
    """Triton finds the current stream itself."""
    function, constants = specialize(rule, kernel.phase, kernel.storage, launch.is_cpu)
    function[(kernel.blocks,)](launch, kernel.first_chunk, kernel.end_chunk, **constants)
