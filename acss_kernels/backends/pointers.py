"""Hands a launch to compiled code: as a struct for the CPU, as one uploaded image for a GPU."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acss_kernels.native import extension
from acss_kernels.table import Launch

# A CUDA graph copies its image from host memory again on every replay.
_captured_images: list[Tensor] = []


class Kernel(NamedTuple):
    """One GPU launch, over the chunks of one dtype."""

    dtype: int
    first_chunk: int
    end_chunk: int
    sums: bool
    apply: bool


def native_launch(launch: Launch) -> Any:
    sums, grad_scale, lr_scale, stats = (
        launch.sums,
        launch.grad_scale,
        launch.lr_scale,
        launch.stats,
    )
    r_max, normalize, per_tensor = launch.ratio
    return extension.Launch(
        *(launch.rule, launch.mode, launch.from_saved, launch.paired, per_tensor, normalize, r_max),
        launch.max_norm,
        0 if sums is None else sums.data_ptr(),
        0 if sums is None else sums.shape[0] - 1,
        0 if grad_scale is None else grad_scale.data_ptr(),
        0 if lr_scale is None else lr_scale.data_ptr(),
        0 if stats is None else stats.data_ptr(),
    )


def gpu_kernels(
    table: Any, launch: Launch, device: torch.device, sums: bool, apply: bool, can_fuse: bool
) -> Iterator[tuple[Tensor, Kernel]]:
    """Uploads the table, then yields each kernel to launch while the device is current.

    The buffers come from torch's allocators on the current stream, which keep them from being
    reused until the work queued here has run. CPU tensors serve interpreters.
    """
    is_cuda = device.type == "cuda"
    with torch.cuda.device(device) if is_cuda else nullcontext():
        runs = table.plan_for_gpu()
        partials = (
            torch.empty(3 * runs[-1][2], dtype=torch.float64, device=device) if sums else None
        )
        host = torch.empty(table.image_words(), dtype=torch.int64, device="cpu", pin_memory=is_cuda)
        address = 0 if partials is None else partials.data_ptr()
        table.write_image(native_launch(launch), address, host.data_ptr())
        image = host.to(device, non_blocking=True)
        if is_cuda and torch.cuda.is_current_stream_capturing():
            _captured_images.append(host)
        fuses = sums and apply and can_fuse and len(runs) == 1
        phases = [(True, True)] if fuses else [(True, False)] * sums + [(False, True)] * apply
        for phase in phases:
            for dtype, first_chunk, end_chunk in runs:
                yield image, Kernel(dtype, first_chunk, end_chunk, *phase)
