"""The host's part of a call on a GPU, for the CUDA and the Triton kernels."""

from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from acss_kernels.launch import Job, Launch
from acss_kernels.layout import Phase
from acss_kernels.native import extension

# Gradients mostly move between a few sets of addresses, and a step has a table for each sweep.
_KEPT_UPLOADS = 12
# A CUDA graph reads these again on every replay.
_captured: list[Tensor] = []


class Kernel(NamedTuple):
    phase: int
    storage: int
    first_chunk: int
    end_chunk: int
    blocks: int


# It gets the launch on the device, the update rule's index, the kernel and the stream.
Launcher = Callable[[Tensor, int, Kernel, int], None]


def _sweep(phase: int, storage: int, first_chunk: int, end_chunk: int) -> Kernel:
    chunks = end_chunk - first_chunk
    run_length = -(-chunks // extension.MAX_GPU_BLOCKS)
    return Kernel(phase, storage, first_chunk, end_chunk, -(-chunks // run_length))


def upload(data: bytes, device: torch.device) -> Tensor:
    """CPU tensors serve Triton's interpreter, and the emulated CUDA kernels."""
    host = torch.frombuffer(bytearray(data), dtype=torch.int64)
    if device.type == "cpu":
        return host
    host = host.pin_memory()
    if torch.cuda.is_current_stream_capturing():
        _captured.append(host)
    return host.to(device, non_blocking=True)


class _Workspace:
    """What one plan keeps on the device for one stream.

    The memory comes from torch's allocator on that stream, which does not hand it out again until
    the work that is queued there has run.
    """

    def __init__(self, rows: int, device: torch.device) -> None:
        self.rows, self.device = rows, device
        sizes = 3 * (extension.MAX_GPU_BLOCKS + rows), extension.WORDS["RowStep"]["words"] * rows
        self.partials, self.row_steps = (
            torch.empty(size, dtype=torch.float64, device=device) for size in sizes
        )
        self.tables: OrderedDict[bytes, Tensor] = OrderedDict()
        self.launches: OrderedDict[bytes, Tensor] = OrderedDict()

    def uploaded(self, data: bytes, kept: OrderedDict[bytes, Tensor]) -> Tensor:
        """Uploads only what is not there yet."""
        if (tensor := kept.get(data)) is not None:
            kept.move_to_end(data)
            return tensor
        if len(kept) == _KEPT_UPLOADS:
            kept.popitem(last=False)
        tensor = kept[data] = upload(data, self.device)
        return tensor


def run(launch_kernel: Launcher, job: Job, launch: Launch) -> None:
    if job.device.type == "cpu":
        _run(launch_kernel, job, launch, stream=0, is_captured=False)
        return
    with torch.cuda.device(job.device):
        stream = torch.cuda.current_stream().cuda_stream
        _run(launch_kernel, job, launch, stream, torch.cuda.is_current_stream_capturing())


def _run(launch_kernel: Launcher, job: Job, launch: Launch, stream: int, is_captured: bool) -> None:
    rows, key = sum(group.size for group in job.operands.groups), (job.device, stream)
    workspace = None if is_captured else job.cache.get(key)
    if workspace is None or workspace.rows != rows:
        workspace = _Workspace(rows, job.device)
        if not is_captured:
            job.cache[key] = workspace
    table_bytes, runs = job.table.for_gpu()
    table, chunks = workspace.uploaded(table_bytes, workspace.tables), runs[-1][2]
    settings = job.table.gpu_launch(launch, table, chunks, workspace.partials, workspace.row_steps)
    on_device = workspace.uploaded(settings, workspace.launches)
    if is_captured:
        _captured.extend((workspace.partials, workspace.row_steps, table, on_device))

    kernels = [_sweep(Phase.REDUCING, 0, 0, chunks)] if launch.reduces else []
    kernels.append(Kernel(Phase.DECIDING, 0, 0, 0, 1))
    if launch.decides:
        kernels += [_sweep(Phase.UPDATING, *run) for run in runs]
    for kernel in kernels:
        launch_kernel(on_device, launch.rule, kernel, stream)


def launch_cuda(launch: Tensor, rule: int, kernel: Kernel, stream: int) -> None:
    extension.launch_cuda(launch.device.index, stream, launch.data_ptr(), rule, *kernel)
