"""The base of every optimizer: when gradients are evaluated, measured and applied."""

import math
import sys
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, ClassVar, Literal

import torch
from torch.optim.optimizer import ParamsT, register_optimizer_step_pre_hook

from acss import checkpoint, refusals
from acss.distributed import has_peers
from acss.probe.journal import check_restorable
from acss.recorder import Recorder
from acss.stats import Stats
from acss.step_sizes.base import StepSize
from acss.step_sizes.curvature import Curvature
from acss.stepper import Stepper
from acss_kernels import backends
from acss_kernels.native import extension
from acss_kernels.rules import UpdateRule
from acss_kernels.selection import backend_for, select_backend
from acss_kernels.torch_private import leave_unscaling_to_the_scaler, never_compiled

Closure = Callable[[], Any]
# "default" stands for `Curvature()`. With a rule itself in the signature, LightningCLI would pass
# that rule's options to whichever rule a config file chooses.
StepSizeArgument = StepSize | Literal["default"] | None
_ZERO_MODULE = "torch.distributed.optim.zero_redundancy_optimizer"


class FusedOptimizer(torch.optim.Optimizer):
    """An update rule, which a subclass names, combined with a step-size rule.

    Keyword-only arguments beside those of the torch.optim namesake:
        step_size: `Curvature()` by default, another rule, or None for the plain optimizer.
        state_dtype: None to follow the weights, or torch.float32, torch.bfloat16 or torch.int8. A
            parameter group may have its own.
        backend: None for the fastest that can run, or "cpu", "cuda", "triton" or "reference".
        restore: objects that the closure changes where a probe cannot see it, such as a NumPy
            generator or a dict.
    """

    update_rule: ClassVar[UpdateRule]
    _constructed: set[int] | None = None  # the ids of the parameters so far, in the constructor

    def __init__(
        self,
        params: ParamsT,
        *,
        step_size: StepSizeArgument,
        state_dtype: torch.dtype | None,
        backend: str | None,
        restore: Iterable[object],
        **options: Any,
    ) -> None:
        backends.check_name(backend)
        self.backend, self.restore = backend, check_restorable(restore)
        self._make_stepper()
        self.step_size = Curvature() if step_size == "default" else step_size
        self._constructed, self._state_dtype = set(), state_dtype
        super().__init__(params, **options)
        self._constructed = None
        leave_unscaling_to_the_scaler(self)
        self._stepper.follow(self.param_groups, self.state)
        for group in self.param_groups if self.state else ():  # which Adagrad makes at once
            for param in group["params"]:
                self._stepper.engine.store.start_afresh(self.state, param, group)
        if has_peers() and _ZERO_MODULE in sys.modules:
            _watch_for_zero_redundancy()

    def _make_stepper(self) -> None:
        self._stepper = Stepper(self.update_rule, self.backend, self.restore)
        self._recorder = Recorder(self._stepper)

    @never_compiled
    def step(self, closure: Closure | None = None) -> Any:  # type: ignore[override]
        """Takes one step, and returns the loss of the closure's first evaluation."""
        stepper, loss = self._stepper, None
        stepper.follow(self.param_groups, self.state)
        if closure is None:
            stepper.update(loss=None)
        elif _is_lightnings(closure):
            # It clips, logs and holds only the last micro-batch. ProbeCallback measures inside it.
            with torch.enable_grad():
                loss = closure()
            stepper.update(loss=None)
        elif stepper.rule_probes:
            loss = stepper.evaluate_and_measure(closure, scaler=None, then_update=True)
        else:
            loss = stepper.evaluate(closure)
            stepper.update(loss)
        return loss

    @property
    def step_size(self) -> StepSize | None:
        """The step-size rule. Another may be assigned between steps, and then starts afresh."""
        return self._stepper.rule

    @step_size.setter
    def step_size(self, rule: StepSize | None) -> None:
        stepper, groups = self._stepper, vars(self).get("param_groups", [])
        if not isinstance(rule, StepSize | None):
            raise TypeError(f"step_size must be a rule like acss.Curvature() or None: {rule!r}")
        if rule == stepper.rule:
            return
        if stepper.prober.is_replaying or not self._recorder.is_empty:
            raise RuntimeError("step_size can be assigned only between steps")
        for group in groups if rule is not None else ():
            rule.check(self.update_rule, group)  # type: ignore[union-attr]
            refusals.refuse_partitioned(group["params"])
        stepper.switch_to(rule, groups)
        checkpoint.mark_groups(groups, rule)

    @property
    def stats(self) -> Stats:
        """A snapshot of the last step's figures, as device tensors."""
        stepper, rule = self._stepper, self.step_size
        return stepper.engine.stats.snapshot(rule.figures(stepper.memory) if rule else {})

    def explain(self) -> str:
        """The last step's rate and the reasons for it, in words. It waits for a GPU."""
        rule, lr = self.step_size, self.stats.lr.item()
        sentences = [
            f"{type(rule or self).__name__}:",
            "" if math.isnan(lr) else f"The last step ran at lr {lr:.3g}.",
            rule.explain(self._stepper.memory, lr) if rule else "",
        ]
        return " ".join(filter(None, sentences))

    @property
    def probing(self) -> bool:
        """True while the closure is being evaluated for anything but the step's own gradient."""
        prober = self._stepper.prober
        prober.was_asked_if_probing = True
        return prober.is_replaying

    @never_compiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            super().zero_grad(set_to_none=False)
            return
        for group in self.param_groups:
            extension.set_gradients(list(group["params"]), None)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # Without one, the groups have exactly the keys of torch.optim's.
        if self._constructed is not None and self._state_dtype is not None:
            self.defaults["state_dtype"] = self._state_dtype
        group = self._completed(param_group)
        self._check_group(group)
        if self.backend is not None:
            for device in {param.device for param in group["params"]}:
                select_backend(self.backend, device)
        self.param_groups.append(group)
        self._stepper.gradients.note_inherited(group["params"])
        if self.step_size is not None:
            self.step_size.add_group(self._stepper.memory, group)
        checkpoint.mark_groups(self.param_groups, self.step_size)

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
        self.update_rule.state_format(group)
        if self.step_size is not None:
            self.step_size.check(self.update_rule, group)

    def state_dict(self) -> dict[str, Any]:
        def export(_: object, state_dict: dict[str, Any]) -> None:
            checkpoint.export(state_dict, self.param_groups, self._stepper)

        with self.register_state_dict_post_hook(export, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        loader = checkpoint.Loader(self, self.update_rule, self._check_group)
        with (
            self.register_load_state_dict_pre_hook(loader.check_and_take),
            self.register_load_state_dict_post_hook(
                lambda _: loader.install(self._stepper), prepend=True
            ),
        ):
            super().load_state_dict(state_dict)
        self._recorder.reset()

    def __getstate__(self) -> dict[str, Any]:
        stepper = self._stepper
        kept = stepper.rule, stepper.memory, stepper.engine.stats, stepper.engine.store.hidden_steps
        return super().__getstate__() | {
            "backend": self.backend,
            "restore": self.restore,
            "_kept": kept,
            "_clears_gradients": stepper.clears_gradients,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_kept" in state:  # a copy, and not the call that load_state_dict makes
            self._make_stepper()
            stepper, engine = self._stepper, self._stepper.engine
            stepper.rule, stepper.memory, engine.stats, engine.store.hidden_steps = vars(self).pop(
                "_kept"
            )
            stepper.clears_gradients = vars(self).pop("_clears_gradients", stepper.rule_probes)
            for group in self.param_groups:
                stepper.gradients.note_inherited(group["params"])

    def __repr__(self) -> str:
        devices = dict.fromkeys(p.device for group in self.param_groups for p in group["params"])
        in_use = ", ".join(f"{backend_for(each, self.backend)} on {each}" for each in devices)
        head, _, groups = super().__repr__().partition("\n")
        return f"{head}\nstep_size: {self.step_size}\nbackend: {in_use}\n{groups}"


def _is_lightnings(closure: Closure) -> bool:
    """Whether Lightning made it. One that it only wraps for manual optimization is the user's."""
    inner = closure.args[-1] if isinstance(closure, partial) and closure.args else closure
    modules = (
        getattr(each, "__module__", None) or ""
        for each in (getattr(closure, "func", closure), inner)
    )
    return all(
        module.startswith(("lightning.pytorch.", "pytorch_lightning.")) for module in modules
    )


def _refuse_zero_redundancy(optimizer: Any, *_: object) -> None:
    zero = sys.modules.get(_ZERO_MODULE)
    if zero is not None and isinstance(optimizer, zero.ZeroRedundancyOptimizer):
        inner = getattr(optimizer, "optim", None)
        if isinstance(inner, FusedOptimizer) and inner.step_size is not None:
            raise refusals.partial_gradient("ZeroRedundancyOptimizer")


@cache
def _watch_for_zero_redundancy() -> None:
    """It leaves no mark on the optimizer that it makes, but its own step can be seen."""
    register_optimizer_step_pre_hook(_refuse_zero_redundancy)


def unwrap(optimizer: Any) -> Any:
    """The optimizer inside accelerate's or Lightning's wrapper."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    _refuse_zero_redundancy(optimizer)
    return optimizer


def recorder_of(optimizer: FusedOptimizer) -> Recorder:
    """For the integrations, which get it afresh for each micro-batch."""
    optimizer._stepper.follow(optimizer.param_groups, optimizer.state)
    return optimizer._recorder


def tell_run_length(optimizer: Any, steps: float) -> None:
    """For the integrations. A framework that does not know the length gives −1 or infinity."""
    if isinstance(optimizer, FusedOptimizer) and optimizer.step_size and 1 <= steps < math.inf:
        optimizer._stepper.rule = optimizer.step_size.for_run_of(int(steps))


@never_compiled
def measure(optimizer: torch.optim.Optimizer, closure: Closure, scaler: Any = None) -> Any:
    """Evaluates the closure and probes, for a plain `step()` or `scaler.step()` to follow.

    It leaves the weights as they were and `.grad` at the first evaluation's gradient, and returns
    that evaluation's loss. With a `GradScaler`, the closure calls `scaler.scale(loss).backward()`
    and returns the unscaled loss. Under `accelerator.accumulate`, it is called for each
    micro-batch, and probes with all of them after the last.
    """
    inner = unwrap(optimizer)
    if not isinstance(inner, FusedOptimizer):
        raise TypeError(f"optimizer must be one of acss's, not {type(inner).__name__}")
    recorder, stepper = recorder_of(inner), inner._stepper
    scaler = getattr(optimizer, "scaler", None) if scaler is None else scaler
    accumulation = getattr(optimizer, "gradient_state", None)  # accelerate's
    if accumulation is not None and not (accumulation.sync_gradients and recorder.is_empty):
        loss = recorder.accumulate(closure, accumulation.num_steps)
        if accumulation.sync_gradients:
            recorder.measure(scaler, accepts_new_tensors=False)
    elif stepper.rule_probes:
        loss = stepper.evaluate_and_measure(closure, scaler, then_update=False)
    else:
        loss = stepper.evaluate(closure)
        stepper.measure(loss, False, None, then_update=False)
    return loss
