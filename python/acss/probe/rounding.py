"""How coarsely the closure rounds, from the ops that it ran."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

# TF32 has float16's ten bits of mantissa.
_DTYPE_OF_SETTING = {"tf32": torch.float16, "bf16": torch.bfloat16}
_KIND_OF_OP = {
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm", "addbmm"), "matmul"),
    "convolution": "conv",
    "_cudnn_rnn": "rnn",
}


def coarsest(*dtypes: torch.dtype | None) -> torch.dtype | None:
    return next((dtype for dtype in (torch.bfloat16, torch.float16) if dtype in dtypes), None)


def _setting(device: torch.device, kind: str) -> str:
    backends: Any = torch.backends
    if device.type == "cuda":
        return getattr(backends.cuda if kind == "matmul" else backends.cudnn, kind).fp32_precision
    return getattr(backends.mkldnn, kind).fp32_precision if device.type == "cpu" else "ieee"


@cache
def _takes_effect(device: torch.device, kind: str, setting: str) -> bool:
    """A setting only allows rounding. Whether the hardware does it is tried on a CPU."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    x = torch.full((4, 64, 16, 16), 1 + 2**-13, dtype=torch.float32, device=device)
    identity = torch.eye(64, dtype=torch.float32, device=device)
    with torch.autocast("cpu", enabled=False):
        if kind == "conv":
            return not torch.equal(torch.conv2d(x, identity[..., None, None]), x)
        return not torch.equal(x.view(-1, 64) @ identity, x.view(-1, 64))


class Rounding:
    def __init__(self) -> None:
        self.in_this_step: torch.dtype | None = None  # of the results that have a gradient
        self._in_backward: torch.dtype | None = None
        self._unseen_in_ordinary_steps: torch.dtype | None = None
        self._float32_products: set[tuple[torch.device, str]] = set()

    def note_op(self, name: str, result: Tensor, in_backward: bool) -> None:
        if in_backward:
            self._in_backward = coarsest(self._in_backward, result.dtype)
        if result.dtype == torch.float32 and (kind := _KIND_OF_OP.get(name)):
            self._float32_products.add((result.device, kind))

    def end_rehearsal(self, runs_compiled: bool) -> None:
        """Compiled code may switch between graphs unseen, so its coarsest is kept for good."""
        seen, self._in_backward = coarsest(self._in_backward, self.in_this_step), None
        if runs_compiled:
            self._unseen_in_ordinary_steps = coarsest(seen, self._unseen_in_ordinary_steps)
        else:
            self._unseen_in_ordinary_steps = None if seen == self.in_this_step else seen

    def dtype(self) -> torch.dtype | None:
        """bfloat16 or float16, or None if nothing was rounded below float32."""
        found = [self.in_this_step, self._in_backward, self._unseen_in_ordinary_steps]
        for device, kind in self._float32_products:
            setting = _setting(device, kind)
            if setting in _DTYPE_OF_SETTING and _takes_effect(device, kind, setting):
                found.append(_DTYPE_OF_SETTING[setting])
        return coarsest(*found)
