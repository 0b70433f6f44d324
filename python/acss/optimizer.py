"""The base of every optimizer: when gradients are evaluated, measured and applied."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, ClassVar, NamedTuple

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from acss import checkpoint, unsupported
from acss.gradients import GradientLedger
from acss.interrupts import DeferredInterrupt
from acss.probe import Prober, Rewind
from acss.roster import Roster
from acss.state import StateStore
from acss.stats import Stats, StatsBuffer
from acss.step import Step
from acss.step_sizes.base import StepSize
from acss.step_sizes.curvature import Curvature
from acss_kernels.backends import check_backend_name, select_backend
from acss_kernels.rules import UpdateRule

Closure = Callable[[], Any]
_DEFAULT_STEP_SIZE = Curvature()
_GLOBAL_HOOKS = (_global_optimizer_pre_hooks, _global_optimizer_post_hooks)


class _Measurement(NamedTuple):
    """What `measure` leaves for the `step()` that follows."""

    reading: Any
    loss: Any


class FusedOptimizer(torch.optim.Optimizer):
    """An update rule, which a subclass names, combined with a step-size rule.

    Keyword-only arguments beside those of the torch.optim namesake:
        step_size: `Curvature()` by default, another rule, or None for the plain optimizer.
        backend: None for the fastest that can run, or "cpu", "cuda", "triton" or "reference".
    """

    update_rule: ClassVar[UpdateRule]
    _constructed: set[int] | None = None

    def __init_subclass__(cls) -> None:
        namesakes = [b for b in cls.__bases__ if b.__module__.startswith("torch.optim")]
        if namesakes:
            own = list(inspect.signature(FusedOptimizer.__init__).parameters.values())
            inherited = inspect.signature(namesakes[0]).parameters.values()
            added = [p for p in own if p.kind is p.KEYWORD_ONLY]
            cls.__signature__ = inspect.Signature([*inherited, *added])  # type: ignore[attr-defined]
        elif "__init__" in vars(cls):
            cls.__signature__ = None  # type: ignore[attr-defined]

    def __init__(
        self,
        *args: Any,
        step_size: StepSize | None = _DEFAULT_STEP_SIZE,
        backend: str | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(step_size, StepSize | None):
            raise TypeError(
                f"step_size must be a rule like acss.Curvature() or None: {step_size!r}"
            )
        check_backend_name(backend)
        if step_size is not None:
            unsupported.refuse_wrapping_callers()
        self.step_size, self.backend = step_size, backend
        self._memory: dict[str, Any] = {}  # the step-size rule's, and part of a checkpoint
        self._stats = StatsBuffer()
        self._store = StateStore(self.update_rule)
        self._reset_transients()
        self._constructed = set()  # ids of the parameters so far
        super().__init__(*args, **kwargs)
        self._constructed = None
        # With this, which `fused=True` sets, GradScaler would leave the unscaling to us.
        vars(self).pop("_step_supports_amp_scaling", None)
        if self.state:
            self._store.recreate(self.state, self.param_groups)

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch.optim wraps `step` with this. Its profiler range costs 10 µs even unobserved."""
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @wraps(func)
        def step(self: Any, *args: Any, **kwargs: Any) -> Any:
            is_observed = (
                any(_GLOBAL_HOOKS)
                or self._optimizer_step_pre_hooks
                or self._optimizer_step_post_hooks
                or torch.compiler.is_compiling()
                or torch.autograd._profiler_enabled()
            )
            return (observed if is_observed else func)(self, *args, **kwargs)

        return step

    def _reset_transients(self) -> None:
        self._roster = Roster([])
        self._ledger = GradientLedger()
        self._prober = Prober()
        self._measurement: _Measurement | None = None

    @property
    def stats(self) -> Stats:
        """A snapshot of the last step's figures, as device tensors."""
        return self._stats.snapshot()

    @property
    def probing(self) -> bool:
        """True while the closure is being evaluated for a probe."""
        return self._prober.evaluating

    @property
    def _probes(self) -> bool:
        return self.step_size is not None and self.step_size.probes

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        group = self._completed(param_group)
        self._check_group(group)
        if self.backend is not None:
            for device in {param.device for param in group["params"]}:
                select_backend(self.backend, device)
        self.param_groups.append(group)
        self._ledger.add(group["params"])
        if self.step_size is not None:
            self.step_size.add_group(self._memory, group)
        checkpoint.mark_groups(self)

    def _completed(self, param_group: dict[str, Any]) -> dict[str, Any]:
        """The group as torch.optim checks it and fills it in."""
        groups, seen = self.param_groups, self._constructed
        # torch.optim compares it with every earlier parameter: minutes for thousands of groups.
        self.param_groups = groups[: None if seen is None else 1]
        try:
            super().add_param_group(param_group)
            group = self.param_groups[-1]
        finally:
            self.param_groups = groups
        if seen is not None:
            if not seen.isdisjoint(map(id, group["params"])):
                raise ValueError("some parameters appear in more than one parameter group")
            seen.update(map(id, group["params"]))
        return group

    def _check_group(self, group: dict[str, Any]) -> None:
        if group.get("differentiable"):
            raise ValueError("differentiable=True is not supported: the kernels work in place")
        if self.step_size is not None:
            self.step_size.check(self.update_rule, group)

    @torch._disable_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        if set_to_none:
            for group in self.param_groups:
                for param in group["params"]:
                    param.grad = None
        else:
            super().zero_grad(set_to_none=False)
            if self._probes and not self.probing:
                self._ledger.record(self._current_roster().grads())
        if not self._prober.evaluating:
            self._measurement = None

    @torch._disable_dynamo
    def step(self, closure: Closure | None = None) -> Any:  # type: ignore[override]
        """Takes one step, and returns the loss of the closure's first evaluation."""
        loss = whole_loss = None
        if closure is not None and _is_lightnings(closure):
            # It clips, logs and holds only the last micro-batch. ProbeCallback measures inside it.
            with torch.enable_grad():
                loss = closure()
        elif closure is not None and self._probes:
            return self._evaluate_and_measure(closure, scaler=None, then_update=True)
        elif closure is not None:
            self._measurement = None
            with torch.enable_grad():
                loss = whole_loss = closure()

        measurement, self._measurement = self._measurement, None
        step = Step(self, measurement.loss if measurement else whole_loss)
        if self.step_size is None:
            step.update_unchecked()
        elif not self._probes:
            self.step_size.update(step, None)
        elif measurement and self._ledger.holds(step.grads):
            self.step_size.update(step, measurement.reading)
            self._ledger.record(step.grads)
        elif step.has_zero_gradient():
            step.is_measured = False
            self.step_size.update(step, None)
        else:
            unsupported.refuse_wrapping_callers()
            raise unsupported.unmeasured_gradients(self.step_size)
        return loss

    def _current_roster(self) -> Roster:
        if not self._roster.lists(self.param_groups):
            self._roster = Roster(self.param_groups)
            if self.step_size is not None:
                unsupported.refuse_wrapped_params(self._roster.params)
        return self._roster

    def _evaluate_and_measure(self, closure: Closure, scaler: Any, then_update: bool) -> Any:
        if self.probing:
            raise RuntimeError("the closure must not call step() or acss.measure()")
        roster = self._current_roster()
        self._drop_old_gradients(roster)
        rewind = self._rewind_if_due(roster)
        try:
            with torch.enable_grad():
                loss = closure()
        except BaseException:
            # A retry must not mistake what this evaluation left for foreign gradients.
            self._ledger.record(self._roster.grads())
            raise
        self._measure(loss, closure, rewind, scaler, then_update)
        return loss

    def _drop_old_gradients(self, roster: Roster) -> None:
        grads = roster.grads()
        # After a measurement that no step used, its gradients may have been clipped since.
        new = self._ledger.new_among(grads, edits_count=self._measurement is None)
        if new and not roster.are_zero(new, self.backend):
            raise unsupported.outside_gradients()
        self._measurement = None
        roster.clear_grads(grads)

    def _rewind_if_due(self, roster: Roster) -> Rewind | None:
        """Call before the first evaluation: notes what a probe will have to go back to."""
        if self.step_size is None or not self.step_size.is_due(self._memory):
            return None
        return self._prober.mark(roster)

    def _measure(
        self, loss: Any, closure: Closure, rewind: Rewind | None, scaler: Any, then_update: bool
    ) -> None:
        """Probes around the gradients in `.grad`, which `closure` can compute again."""
        if self.step_size is None:
            return
        with DeferredInterrupt(rewind is not None) as interrupt:
            step = Step(self, loss, scaler)
            step.updates_next = then_update
            try:
                reading = None
                if rewind is not None:
                    step.allow_probes(closure, rewind, interrupt)
                    reading = self.step_size.measure(step)
                if then_update:
                    self.step_size.update(step, reading)
                else:
                    self._measurement = _Measurement(reading, step.detached_loss)
            finally:
                step.finish()
                self._ledger.record(step.grads, self._prober.take_versions())

    def state_dict(self) -> dict[str, Any]:
        with self.register_state_dict_post_hook(checkpoint.export, prepend=True):  # type: ignore[arg-type]
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        loader = checkpoint.Loader(self)
        with (
            self.register_load_state_dict_pre_hook(loader.check_and_take),
            self.register_load_state_dict_post_hook(loader.install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        kept = ("step_size", "backend", "_memory", "_stats")
        state = super().__getstate__() | {name: getattr(self, name) for name in kept}
        return state | {"_hidden_steps": self._store.hidden_steps}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_hidden_steps" in state:  # a copy, not the call that load_state_dict makes
            self._store = StateStore(self.update_rule, vars(self).pop("_hidden_steps"))
            self._reset_transients()
            for group in self.param_groups:
                self._ledger.add(group["params"])


def _is_lightnings(closure: Closure) -> bool:
    module = getattr(getattr(closure, "func", closure), "__module__", None)
    return bool(module) and str(module).startswith(("lightning.pytorch.", "pytorch_lightning."))


def unwrap(optimizer: Any) -> Any:
    """The optimizer inside accelerate's or Lightning's wrapper."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


@torch._disable_dynamo
def measure(optimizer: torch.optim.Optimizer, closure: Closure, scaler: Any = None) -> Any:
    """Evaluates the closure and probes, for a plain `step()` or `scaler.step()` to follow.

    It leaves the weights as they were and `.grad` at the first evaluation's gradient, and returns
    that evaluation's loss. With a `GradScaler`, the closure calls `scaler.scale(loss).backward()`
    and returns the unscaled loss. accelerate's scaler is found without being passed.
    """
    inner = unwrap(optimizer)
    if not isinstance(inner, FusedOptimizer):
        unsupported.refuse_wrapper(inner)
        raise TypeError(f"optimizer must be one of acss's, not {type(inner).__name__}")
    if inner._probes:
        scaler = getattr(optimizer, "scaler", None) if scaler is None else scaler
        return inner._evaluate_and_measure(closure, scaler, then_update=False)
    with torch.enable_grad():
        loss = closure()
    inner._measure(loss, closure, None, None, then_update=False)
    return loss
