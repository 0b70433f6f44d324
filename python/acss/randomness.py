"""The global random generators of torch, Python and NumPy, as one snapshot."""

import ctypes
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

_MT19937_BYTES = 624 * 4 + 4
_last_numpy_state: tuple[bytes, Any] = (b"", None)


def _numpy_state() -> Any:
    """The same object as last time if nothing was drawn: NumPy takes 20 µs to report its state."""
    global _last_numpy_state
    generator = np.random.get_bit_generator()
    if type(generator) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    raw = ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)
    last_raw, state = _last_numpy_state
    # A cached normal deviate can be drawn without changing the raw state.
    if raw != last_raw or state["has_gauss"]:
        state = np.random.get_state(legacy=False)
        _last_numpy_state = raw, state
    return state


class RandomState:
    def __init__(self, accelerators: Iterable[torch.device]) -> None:
        self._cpu = torch.get_rng_state()
        self._devices = {d: torch.get_device_module(d).get_rng_state(d) for d in accelerators}
        self._python = random.getstate()
        self._numpy = _numpy_state()

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)
        random.setstate(self._python)
        if _numpy_state() is not self._numpy:
            np.random.set_state(self._numpy)
