"""Lets a watch see the Python code that a backward pass calls: hooks and custom functions."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch.overrides import TorchFunctionMode

from acss.probe import call_events
from acss_kernels.torch_private import BACKWARD_CODE, active_modes, never_compiled, set_active_modes

_OUR_SIDE = ("torch.", "acss.")
_WRAPPERS = (
    "torch.distributed.fsdp",
    "torch.distributed.algorithms.ddp_comm_hooks",
    "torch.nn.parallel",
)


class ModeInBackward(call_events.Listener):
    """A mode is off while it handles a call, `backward()` included. This turns it on again at the
    last moment. Autograd's own ops do not pass through it, so they cost nothing."""

    def __init__(self, mode: TorchFunctionMode) -> None:
        super().__init__()
        self._waiting: TorchFunctionMode | None = mode

    def run(self, backward: Callable[[], Any]) -> Any:
        modes = active_modes()
        try:
            with self:
                return backward()
        finally:
            set_active_modes(modes)

    @never_compiled
    def start_backward(self, frame: FrameType) -> None:
        if self._waiting is not None:  # or else this pass is nested in ours
            set_active_modes([*active_modes(), self._waiting])
            self._waiting = None


def is_called_by_user() -> bool:
    """In a backward pass: whether the user's code made this call, not autograd, DDP or FSDP2."""
    frame, has_user_code = sys._getframe().f_back, False
    while frame is not None and frame.f_code is not BACKWARD_CODE:
        module = frame.f_globals.get("__name__") or ""
        if module.startswith(_WRAPPERS):
            return False
        has_user_code |= not module.startswith(_OUR_SIDE)
        frame = frame.f_back
    return has_user_code
