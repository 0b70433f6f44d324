"""What `acss.measure` leaves for the `step()` that follows, and whether it still applies."""

import weakref
from collections.abc import Callable
from operator import is_
from typing import Any

from torch import Tensor

from acss import refusals
from acss.engine import Engine
from acss.parameters import Grads
from acss.probe.gradients import memory_of, versions_of
from acss.step import Step

_pending: "weakref.WeakSet[Measurement]" = weakref.WeakSet()
_PARALLEL = 0.999  # the squared cosine that rounding leaves a rescaled gradient above


class Measurement:
    def __init__(
        self, step: Step, params: list[Tensor], reading: Any, may_be_averaged: bool
    ) -> None:
        """`may_be_averaged` says that other ranks exist, which the closure did not talk to."""
        self.reading, self.loss = reading, step.detached_loss
        self._params, self._grads, self._sums = params, step.grads, step.last_sums
        self._versions = versions_of(step.grads, memory_of(step.grads))
        self._copies = None
        if may_be_averaged:
            self._copies = [None if g is None else g.detach().clone() for g in step.grads]
        self.accepts_new_tensors = False
        _pending.add(self)

    def describes(self, grads: Grads) -> bool:
        """Whether these are the measured tensors, perhaps clipped or unscaled in place."""
        if len(grads) != len(self._grads):
            return False
        if self.accepts_new_tensors:
            return True
        pairs = zip(grads, self._grads, strict=True)
        return all(map(is_, grads, self._grads)) or all(g is None or g is own for g, own in pairs)

    def check_edits(self, engine: Engine, grads: Grads) -> None:
        if self.accepts_new_tensors:
            return
        parameters = engine.parameters
        if parameters.having(self._grads) and not parameters.having(grads):
            raise refusals.discarded_measurement()
        if self._copies is not None:
            pair = (engine.prepare(each, will_update=False) for each in (grads, self._copies))
            for a, b, c in engine.sums(*pair)[:-1].tolist():
                # With h the measured gradient, ⟨g, h⟩ = a − c and ‖h‖² = a + b − 2c.
                if (a - c) ** 2 < _PARALLEL * a * (a + b - 2 * c) > 1e-12 * a * a:
                    raise refusals.edited_after_measuring()
        # Only the CPU's gradients can be looked at without waiting.
        if self._sums is not None and self._sums.is_cpu and not parameters.is_sharded:
            memory = memory_of(grads)
            is_edited = versions_of(grads, memory) != self._versions
            if (
                is_edited
                and self._sums[-1, 0] > 0
                and not any(g is not None and g.any() for g in reversed(memory))
            ):
                raise refusals.discarded_measurement()

    def was_in_vain(self, engine: Engine) -> bool:
        """Whether its gradient is not finite, so that a GradScaler has called no `step()`."""
        sums = engine.sums(engine.prepare(engine.parameters.grads(), will_update=False))
        if engine.parameters.is_sharded:
            sums = engine.parameters.sharding.all_reduce(sums, per_tensor=False)
        return not sums[-1, 0].isfinite()

    def retire(self) -> None:
        _pending.discard(self)


def run_sparing_other_measurements(closure: Callable[[], Any]) -> Any:
    """Lets several optimizers measure one closure, and then all step."""
    if not _pending:
        return closure()
    waiting = [
        (param, grad)
        for measurement in list(_pending)
        for param, grad in zip(measurement._params, measurement._grads, strict=True)
        if grad is not None and param.grad is grad
    ]
    for param, _ in waiting:
        param.grad = None
    try:
        return closure()
    finally:
        for param, grad in waiting:
            param.grad = grad
