"""Chooses a device's backend. A GPU backend is used only once it has passed a small check."""

import warnings
from functools import cache

import torch

from acss_kernels import backends, self_check
from acss_kernels.backends import Backend


@cache
def fault(name: str, device: torch.device) -> str | None:
    """Why the backend must not be used on the device, or None."""
    if (obstacle := backends.obstacle(name, device)) or name in ("cpu", "reference"):
        return obstacle
    try:
        backend = backends.load(name)
    except ImportError as error:
        return f"it could not be imported ({error})"
    # Triton would take seconds to compile the 8-bit kernel, which most programs never use.
    if (mismatch := self_check.mismatch(backend, device)) or name == "triton":
        return mismatch
    return self_check.mismatch(backend, device, case=self_check.steps_in_8_bits)


@cache
def select_backend(name: str | None, device: torch.device) -> Backend:
    """The named backend, which runs or raises, or else the best one that works."""
    backends.check_name(name)
    if device.type == "meta":  # the plan will refuse the tensor by name
        return backends.load("reference")
    if name is not None:
        if reason := fault(name, device):
            raise RuntimeError(f"backend={name!r} cannot run on {device}: {reason}")
        return backends.load(name)
    return _best_backend(device)


def _best_backend(device: torch.device) -> Backend:
    reasons = []
    for name in backends.candidates(device):
        if (reason := fault(name, device)) is None:
            break
        reasons.append(f"The {name!r} backend cannot run: {reason}.")
    if reasons or name == "reference":
        speed = ", which is plain torch and several times slower" if name == "reference" else ""
        cause = " ".join(reasons) or "There are no fused kernels for this kind of device."
        warnings.warn(
            f"acss uses its {name!r} backend on {device}{speed}. {cause} `python -m acss` tells "
            f"more, and backend={name!r} silences this warning.",
            RuntimeWarning,
            stacklevel=2,
        )
    return backends.load(name)


def backend_for(device: torch.device | str, backend: str | None = None) -> str:
    """The name of the backend that would run on the device."""
    device = torch.device(device)
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    return select_backend(backend, device).name
