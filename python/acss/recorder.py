"""For loops that hand over one micro-batch at a time: records them, and replays them to probe."""

import copy
import types
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from acss.probe.observer import Closure
from acss.stepper import Stepper
from acss_kernels.torch_private import never_compiled


class Recorder:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._pass_count, self.probes = 0, False
        self.loss: Any = None

    @property
    def is_empty(self) -> bool:
        return not self._pass_count

    @never_compiled
    def record(
        self,
        run: Closure,
        make_replay: Callable[[], Closure],
        model: nn.Module | None = None,
        attributes_of: Iterable[object] = (),
        no_sync: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> Any:
        """Runs one pass. On a step that probes, `make_replay` is called first, for a function that
        repeats it, backward pass included, and returns its share of the loss.

        The attributes of the objects in `attributes_of` are put back after a probe, as a module's
        are. Every replay but the last runs under `no_sync`.
        """
        stepper = self._stepper
        if self.is_empty:
            self.probes = stepper.begin(closure=None)
            if self.probes:
                stepper.prober.prepare_for_framework(model, attributes_of)
        self._pass_count = number = self._pass_count + 1
        try:
            if not self.probes:
                return stepper.run_looking_for_ddp(run)
            replay = make_replay()

            def replay_in_turn() -> Any:
                with no_sync() if number < self._pass_count else nullcontext():
                    return replay()

            return stepper.prober.record(run, replay_in_turn)
        except BaseException:
            self.reset()
            raise

    def accumulate(self, closure: Closure, count: int) -> Any:
        """One of `count` micro-batches, whose backward pass has divided its loss by that."""
        stepper = self._stepper
        outside = stepper.clear_for_closure() if self.is_empty else []

        def share_of(loss: Any) -> Any:
            return None if loss is None else loss / count

        def make_replay() -> Closure:
            as_it_is_now = _frozen(closure)
            return lambda: share_of(as_it_is_now())

        run = partial(self.record, closure, make_replay)
        with torch.enable_grad():
            loss = stepper.gradients.run_expecting_to_clear(run, stepper.engine.parameters, outside)
        if loss is not None:
            self.add_loss(share_of(loss))
        return loss

    def add_loss(self, loss: Any) -> None:
        loss = loss.detach() if isinstance(loss, Tensor) else loss
        self.loss = loss if self.loss is None else self.loss + loss

    @never_compiled
    def measure(self, scaler: Any, accepts_new_tensors: bool) -> None:
        """Call after the last backward pass. With `accepts_new_tensors`, the caller vouches that
        nothing but edits of the gradient will come before `step()`."""
        try:
            if measurement := self._stepper.measure(self.loss, self.probes, scaler, False):
                measurement.accepts_new_tensors = accepts_new_tensors
        finally:
            self.reset()

    def reset(self) -> None:
        if self.probes:
            self._stepper.prober.close()
        self._pass_count, self.probes, self.loss = 0, False, None


class _SharingGraphs(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__deepcopy__ and args[0].requires_grad:
            return args[0]
        return function(*args, **(kwargs or {}))


def copy_batch(batch: Any) -> Any:
    """Training steps pop keys from their batch and edit it in place. A tensor that leads back to
    parameters cannot be copied, and is shared."""
    with _SharingGraphs():
        return copy.deepcopy(batch)


def _frozen(closure: Closure) -> Closure:
    """The function with its variables as they are now. A loop rebinds them before the replay."""
    if not isinstance(closure, types.FunctionType):
        return closure
    cells = tuple(types.CellType() for _ in closure.__closure__ or ())
    for cell, original in zip(cells, closure.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            cell.cell_contents = original.cell_contents
    names = dict(closure.__globals__)
    function = types.FunctionType(closure.__code__, names, None, closure.__defaults__, cells)
    function.__kwdefaults__ = closure.__kwdefaults__
    return function
