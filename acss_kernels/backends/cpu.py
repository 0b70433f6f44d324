"""The C++ kernels, on torch's thread pool."""

from typing import Any

import torch

from acss_kernels.backends.pointers import native_launch
from acss_kernels.table import Launch, Operands


def run(
    operands: Operands, table: Any, launch: Launch, device: torch.device, sums: bool, apply: bool
) -> None:
    table.run_on_cpu(native_launch(launch), sums, apply, torch.get_num_threads())
