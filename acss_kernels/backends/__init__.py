"""Chooses the backend that runs on a device."""

import os
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import torch

from acss_kernels.native import extension

BACKENDS = ("cpu", "cuda", "triton", "reference")  # in order of preference


class Backend(NamedTuple):
    name: str
    # run(operands, table, launch, device, sums, apply)
    run: Callable[..., None]
    needs_pointers: bool


def check_backend_name(name: str | None) -> None:
    if name is not None and name not in BACKENDS:
        raise ValueError(f"backend must be None or one of {', '.join(BACKENDS)}, not {name!r}")


def obstacle(name: str, device: torch.device) -> str | None:
    """Why the backend cannot run on the device, or None if it can."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    if name == "cpu" and device.type != "cpu":
        return "it takes CPU tensors"
    if name == "cuda":
        if not is_nvidia:
            return "it takes tensors on an NVIDIA GPU"
        if not extension.WITH_CUDA:
            return "acss was built without nvcc"
        with torch.cuda.device(device):
            if not extension.cuda_usable(torch.cuda.current_device()):
                return "the driver or the card cannot run the kernels in this build"
    if name == "triton":
        if find_spec("triton") is None:
            return "Triton is not installed"
        if os.environ.get("TRITON_INTERPRET") == "1":
            return None if device.type == "cpu" else "its interpreter takes CPU tensors"
        if not is_nvidia or torch.cuda.get_device_capability(device) < (8, 0):
            return "it needs an NVIDIA GPU from sm_80 up, or TRITON_INTERPRET=1"
    return None


@cache
def select_backend(name: str | None, device: torch.device) -> Backend:
    check_backend_name(name)
    if name is None or device.type == "meta":  # the reference's checks name the meta tensor
        name = next(name for name in BACKENDS if obstacle(name, device) is None)
    elif reason := obstacle(name, device):
        raise RuntimeError(f"backend={name!r} cannot run on {device}: {reason}")
    return Backend(name, import_module(f"{__name__}.{name}").run, name != "reference")


def backend_for(device: torch.device | str, backend: str | None = None) -> str:
    """The name of the backend that would run on the device."""
    return select_backend(backend, torch.device(device)).name
