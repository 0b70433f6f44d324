"""The CUDA kernels, on the tensors' device and its current stream."""

from typing import Any

import torch
from torch import Tensor

from acss_kernels.backends.pointers import Kernel, gpu_kernels
from acss_kernels.native import extension
from acss_kernels.table import Launch, Operands


def run(
    operands: Operands, table: Any, launch: Launch, device: torch.device, sums: bool, apply: bool
) -> None:
    for image, kernel in gpu_kernels(table, launch, device, sums, apply, can_fuse=True):
        launch_kernel(image, launch, kernel)


def launch_kernel(image: Tensor, launch: Launch, kernel: Kernel) -> None:
    stream = torch.cuda.current_stream(image.device).cuda_stream
    extension.launch_cuda(
        image.device.index, stream, image.data_ptr(), launch.rule, launch.mode, *kernel
    )
