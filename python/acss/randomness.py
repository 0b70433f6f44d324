"""The global random generators of torch, Python and NumPy, as one snapshot."""

import _random
import ctypes
import random
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

_MT19937_BYTES = 624 * 4 + 4
_python_generator: Any = random.getstate.__self__  # type: ignore[attr-defined]


class _Twister:
    """A Mersenne Twister's state, fetched only when its memory shows a change.

    Most closures draw from neither Python's nor NumPy's, whose accessors take longer than a small
    model's kernels.
    """

    def __init__(self, address: int, size: int, get: Callable[[], Any]) -> None:
        self._memory = (ctypes.c_char * size).from_address(address)
        self._get = get
        self._last: tuple[bytes, Any] = (b"", None)

    def state(self, may_hide_a_draw: Callable[[Any], Any]) -> Any:
        raw, (last_raw, state) = self._memory.raw, self._last
        if raw != last_raw or may_hide_a_draw(state):
            state = self._get()
            self._last = raw, state
        return state


# Both keep a spare normal deviate outside the twister, which can be drawn without changing it.
def _python_has_spare(state: Any) -> bool:
    return state[2] is not None or _python_generator.gauss_next is not None


def _numpy_has_spare(state: Any) -> bool:
    return state["has_gauss"]


_get_numpy_state = partial(np.random.get_state, legacy=False)
_python = _Twister(
    id(_python_generator) + object.__basicsize__,
    _random.Random.__basicsize__ - object.__basicsize__,
    random.getstate,
)


@lru_cache(maxsize=1)  # which also keeps the generator's memory alive
def _numpy_twister(generator: np.random.MT19937) -> _Twister:
    return _Twister(generator.ctypes.state_address, _MT19937_BYTES, _get_numpy_state)


def _numpy_state() -> Any:
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is not np.random.MT19937:
        return _get_numpy_state()
    return _numpy_twister(generator).state(_numpy_has_spare)


class RandomState:
    def __init__(self, accelerators: Iterable[torch.device]) -> None:
        self._cpu = torch.default_generator.get_state()
        self._devices = {d: torch.get_device_module(d).get_rng_state(d) for d in accelerators}
        self._python = _python.state(_python_has_spare)
        self._numpy = _numpy_state()

    def restore(self) -> None:
        torch.default_generator.set_state(self._cpu)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)
        if _python.state(_python_has_spare) is not self._python:
            random.setstate(self._python)
        if _numpy_state() is not self._numpy:
            np.random.set_state(self._numpy)
