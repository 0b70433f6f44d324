"""The four backends, and why one cannot run on a device."""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import torch

from acss_kernels import gpu, reference
from acss_kernels.launch import Job, Launch
from acss_kernels.native import extension

NAMES = ("cpu", "cuda", "triton", "reference")  # in order of preference


class Backend(NamedTuple):
    name: str
    run: Callable[[Job, Launch], None]

    @property
    def reads_memory(self) -> bool:
        """Whether its kernels take addresses, or else go through torch's ops."""
        return self.name != "reference"


def check_name(name: str | None) -> None:
    if name is not None and name not in NAMES:
        raise ValueError(f"backend must be None or one of {', '.join(NAMES)}, not {name!r}")


def _run_on_cpu(job: Job, launch: Launch) -> None:
    job.table.run_on_cpu(launch, torch.get_num_threads())


def load(name: str) -> Backend:
    if name == "cuda":
        return Backend(name, partial(gpu.run, gpu.launch_cuda))
    if name == "triton":  # which takes a second to import
        return Backend(name, partial(gpu.run, import_module("acss_kernels.triton").launch_kernel))
    return Backend(name, _run_on_cpu if name == "cpu" else reference.run)


def candidates(device: torch.device) -> list[str]:
    """The backends that are meant for this kind of device, best first."""
    if device.type == "cuda":
        return ["triton", "reference"] if torch.version.hip else ["cuda", "triton", "reference"]
    return ["cpu", "reference"] if device.type == "cpu" else ["reference"]


def obstacle(name: str, device: torch.device) -> str | None:
    """Why the backend cannot run on the device, as far as that shows without running it."""
    if name == "triton" and find_spec("triton") is None:
        return "Triton is not installed"
    if name == "triton" and os.environ.get("TRITON_INTERPRET") == "1":
        return None if device.type == "cpu" else "its interpreter takes CPU tensors"
    if name not in candidates(device):
        needs = {"cpu": "the CPU", "cuda": "an NVIDIA GPU", "triton": "an NVIDIA or AMD GPU"}
        return f"it takes tensors on {needs[name]}"
    if name == "cuda":
        if not extension.WITH_CUDA:
            return "acss was built without its CUDA kernels"
        with torch.cuda.device(device):
            return extension.cuda_obstacle(torch.cuda.current_device())
    return None
