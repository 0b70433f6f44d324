"""Replays the closure's draws from the global generators of torch, Python and NumPy.

These are shared by all threads, and going back in one would make a prefetching thread repeat its
samples. So a generator is rewound only if it moved during an evaluation, and the closure is known
to be what draws from it.
"""

import random
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from acss.distributed import has_peers


@dataclass(eq=False)
class GlobalGenerator:
    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    same: Callable[[Any, Any], bool]
    is_closures: bool = False  # the closure is known to draw from it
    is_shared: bool = False  # so is another thread
    is_private: bool = False  # no other thread can
    # Reading Python's and NumPy's state takes as long as a small model's kernels. So until one
    # of them is seen to move, its last state stands in for the one at the start of a pass.
    may_idle: bool = False
    idle_state: Any = None
    # During a replay: where the draws that were seen to be the closure's have left it.
    explained_state: Any = None

    @property
    def may_rewind(self) -> bool:
        return self.is_closures and not self.is_shared

    def note_draw(self, before: Any = None) -> Any:
        """Call after an op of the closure's. Returns the state now. Without the state `before` the
        op, no other thread is suspected of having drawn."""
        after = self.get_state()
        self.is_closures |= before is None or not self.same(before, after)
        if self.explained_state is not None and (
            before is None or self.same(before, self.explained_state)
        ):
            self.explained_state = after
        return after


def _same_torch_state(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.numpy().tobytes() == second.numpy().tobytes()


def _same_numpy_state(first: dict[str, Any], second: dict[str, Any]) -> bool:
    for key, value in first.items():
        other = second.get(key)
        if isinstance(value, np.ndarray):
            value, other = value.tobytes(), np.asarray(other).tobytes()
        if not (_same_numpy_state(value, other or {}) if type(value) is dict else value == other):
            return False
    return True


def other_threads_clocks() -> object:
    """A value that changes whenever another Python thread runs."""
    if threading.active_count() == 1:
        return []
    others = [t for t in threading.enumerate() if t is not threading.current_thread()]
    if others and sys.platform != "linux":
        return object()
    clocks = []
    for thread in others:
        # The id of a thread's CPU clock. pthread_getcpuclockid can crash on one that has ended.
        with suppress(OSError):
            clocks.append(time.clock_gettime_ns(~(thread.native_id or 0) << 3 | 6))
    return clocks


class Randomness:
    """What is known about the global generators, kept between steps."""

    def __init__(self) -> None:
        cpu = torch.default_generator
        self.torch_cpu = GlobalGenerator(cpu.get_state, cpu.set_state, _same_torch_state)
        self.generators = [
            self.torch_cpu,
            GlobalGenerator(random.getstate, random.setstate, tuple.__eq__, may_idle=True),
            GlobalGenerator(
                partial(np.random.get_state, legacy=False),
                np.random.set_state,
                _same_numpy_state,
                may_idle=True,
            ),
        ]
        self._accelerators: dict[torch.device, GlobalGenerator] = {}
        # A generator for the closure alone, once it turns out to share torch's with a thread.
        self.stand_in: torch.Generator | None = None

    def of_device(self, device: torch.device) -> GlobalGenerator:
        if device.type in ("cpu", "meta"):
            return self.torch_cpu
        if device not in self._accelerators:
            module = torch.get_device_module(device)
            self._accelerators[device] = GlobalGenerator(
                partial(module.get_rng_state, device),
                lambda state: module.set_rng_state(state, device),
                _same_torch_state,
            )
            self.generators.append(self._accelerators[device])
        return self._accelerators[device]

    @property
    def needs_stand_in(self) -> bool:
        return self.stand_in is None and self.torch_cpu.is_closures and self.torch_cpu.is_shared

    def forget_idle_states(self) -> None:
        for generator in self.generators:
            generator.idle_state = None

    def start_recording(self) -> "Draws":
        if self.needs_stand_in:
            seed = int(torch.randint(2**62, (), device="cpu"))
            self.stand_in = own = torch.Generator().manual_seed(seed)
            self.generators.append(
                GlobalGenerator(
                    own.get_state,
                    own.set_state,
                    _same_torch_state,
                    is_closures=True,
                    is_private=True,
                )
            )
        draws = Draws(self.generators)
        # cuDNN's RNNs keep their own dropout state, which they derive afresh only after this call.
        for generator in self._accelerators.values():
            if generator.may_rewind:
                generator.set_state(draws.before[generator])
        return draws


class Draws:
    """Which generators moved during one pass, and from where to where."""

    def __init__(self, generators: list[GlobalGenerator]) -> None:
        self._clocks = other_threads_clocks()
        is_alone = self._clocks == [] and not has_peers()
        self._assumed = {g for g in generators if is_alone and g.idle_state is not None}
        self.before = {g: g.idle_state if g in self._assumed else g.get_state() for g in generators}
        self._after: dict[GlobalGenerator, Any] = {}

    def stop(self) -> None:
        for generator, before in self.before.items():
            if not generator.same(before, after := generator.get_state()):
                self._after[generator], generator.may_idle = after, False
            generator.idle_state = after if generator.may_idle else None
        if self._after and other_threads_clocks() == self._clocks:
            for generator in self._after.keys() - self._assumed:
                generator.is_closures = True

    @property
    def is_inexact(self) -> bool:
        """Whether a generator has moved, but perhaps before this pass began."""
        return not self._assumed.isdisjoint(self._after)

    def _rewound(self) -> list[GlobalGenerator]:
        return [each for each in self._after if each.may_rewind or each in self._assumed]

    def undo(self) -> None:
        for generator in self._rewound():
            generator.set_state(self.before[generator])

    def doubtful(self) -> list[GlobalGenerator]:
        """Those that moved while other threads ran, so that it is not known who drew."""
        return [each for each in self._after if not (each.is_shared or each in self._rewound())]

    def replay(self, run: Callable[[], Any]) -> Any:
        """Runs the pass again on the same numbers, and leaves the generators as it found them."""
        if not self._after:
            return run()
        now = {each: each.get_state() for each in self._rewound()}
        doubtful = {each: each.get_state() for each in self.doubtful()}
        for generator, state in doubtful.items():
            generator.explained_state = state
        clocks = other_threads_clocks()
        self.undo()
        try:
            result = run()
            # The same pass ends in the same state, unless another thread has drawn too.
            if other_threads_clocks() != clocks:
                for generator in now:
                    if not generator.same(self._after[generator], generator.get_state()):
                        generator.is_shared = not generator.is_private
                for generator, state in doubtful.items():
                    if generator.same(generator.explained_state, generator.get_state()):
                        now[generator] = state
            else:  # whoever drew from these before, this time it can only have been the closure
                now |= doubtful
            return result
        finally:
            for generator in doubtful:
                generator.explained_state = None
            for generator, state in now.items():
                if not generator.is_shared:
                    generator.set_state(state)
