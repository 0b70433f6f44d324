"""The course of a step: evaluate the closure, let the step-size rule measure, and update."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from acss import refusals
from acss.distributed import has_peers
from acss.engine import Engine
from acss.measurement import Measurement, run_sparing_other_measurements
from acss.probe.gradients import Gradients
from acss.probe.module_watch import watching_calls
from acss.probe.observer import Closure, enclosing_journals
from acss.probe.prober import Prober
from acss.state import State
from acss.step import Memory, Step
from acss.step_sizes.base import StepSize
from acss_kernels.rules import UpdateRule


class Stepper:
    """Holds all that an optimizer keeps between steps, apart from its groups and its state."""

    def __init__(self, update_rule: UpdateRule, backend: str | None, named: list[object]) -> None:
        self.engine, self.gradients = Engine(update_rule, backend), Gradients()
        self.prober = Prober(self.gradients, named)
        self.rule: StepSize | None = None
        self.memory: Memory = {}  # the step-size rule's, and part of a checkpoint
        self._groups: list[dict[str, Any]] = []
        self._measurement: Measurement | None = None
        self._has_looked_for_ddp = self._has_had_gradient = False
        # A closure that leaves out `zero_grad` must go on working after a change of rule.
        self.clears_gradients = self._owns_gradients = False

    @property
    def rule_probes(self) -> bool:
        return self.rule is not None and self.rule.probes

    def follow(self, groups: list[dict[str, Any]], state: State) -> None:
        """Call first. Anybody may have replaced or edited these since the last step."""
        engine, self._groups = self.engine, groups
        if engine.follow(groups, state):
            if self.rule is not None:
                # DeepSpeed marks the parameters that it has taken out of the groups.
                listed = (param for group in groups for param in group["params"])
                refusals.refuse_partitioned([*engine.parameters.tensors, *listed])
            engine.list_parameters(groups)
        # This step may be part of another optimizer's closure, whose probe cannot see our kernels.
        for journal in enclosing_journals():
            if journal is not self.prober.journal:
                journal.note_optimizer(engine.parameters.tensors, state)

    def switch_to(self, rule: StepSize | None, groups: list[dict[str, Any]]) -> None:
        self.take_measurement()
        self.rule, self.memory = rule, {} if rule is None else rule.first_memory(groups)
        self.clears_gradients |= rule is not None and (rule.probes or rule.clears_gradients)
        self.engine.saved.release()
        self.engine.stats.restart(*self.engine.stats.counts())
        # The last step's gradients are old, though a rule that does not probe has not noted them.
        self.gradients.note_inherited(param for group in groups for param in group["params"])

    def evaluate_and_measure(self, closure: Closure, scaler: Any, then_update: bool) -> Any:
        """For the rules that probe."""
        parameters, prober = self.engine.parameters, self.prober
        outside = self.drop_old_gradients()
        probes = self.begin(closure)

        def evaluate() -> Any:
            if probes:
                prober.prepare_for(closure)
            run = partial(prober.record, closure) if probes else closure
            return self.gradients.run_expecting_to_clear(run, parameters, outside)

        try:
            with torch.enable_grad():
                loss = run_sparing_other_measurements(evaluate)
            if probes and not self._has_had_gradient:
                self._refuse_missing_backward_pass(loss)
            self.measure(loss, probes, scaler, then_update)
        except BaseException:
            if not outside:  # a retry must not take what this evaluation left for foreign gradients
                self.gradients.note_used(parameters.tensors, parameters.grads())
            raise
        finally:
            if probes:
                prober.close()
        return loss

    def evaluate(self, closure: Closure) -> Any:
        """For the other rules, which add to gradients from outside as PyTorch does."""
        self.clear_for_closure()
        self.take_measurement()
        with torch.enable_grad():
            return self.run_looking_for_ddp(closure)

    def clear_for_closure(self) -> list[int]:
        """Returns the rows whose gradients come from outside, if the rule cannot take those."""
        if self.rule_probes:
            return self.drop_old_gradients()
        if self.clears_gradients:
            self.drop_old_gradients()
            self._owns_gradients = True
        return []

    def run_looking_for_ddp(self, closure: Closure) -> Any:
        """The loss is averaged over DDP's ranks. The first evaluation shows if there are any."""
        if self._has_looked_for_ddp or not (self.rule and self.rule.reads_loss and has_peers()):
            return closure()
        self._has_looked_for_ddp, self.prober.journal.parameters = True, self.engine.parameters
        with watching_calls(self.prober.journal.note_wrapper):
            return closure()

    def drop_old_gradients(self) -> list[int]:
        """Clears the gradients that a step has used. Returns the rows that hold others."""
        engine, unused = self.engine, self.take_measurement()
        parameters = engine.parameters
        if unused and unused.describes(grads := parameters.grads()) and unused.was_in_vain(engine):
            self.gradients.note_used(parameters.tensors, grads)
        return self.gradients.drop_old(parameters, engine.saved.is_outdated)

    def begin(self, closure: object) -> bool:
        """Returns whether this step probes. If so, the prober must be closed afterwards."""
        if self.prober.is_replaying:
            raise RuntimeError("the closure must not call step() or acss.measure()")
        parameters, rule = self.engine.parameters, self.rule
        if rule is None or not (
            rule.is_due(self.memory, len(parameters.tensors))
            or rule.is_brought_forward(self.memory, self._groups)
        ):
            return False
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a probing step cannot be captured; torch.ops.acss can")
        self.prober.begin(parameters, closure)
        return True

    def _refuse_missing_backward_pass(self, loss: Any) -> None:
        """Only until there has been a gradient. Later, the closure may be skipping a batch."""
        parameters = self.engine.parameters
        self._has_had_gradient = bool(parameters.having(parameters.grads()))
        if self._has_had_gradient or self.prober.seen.ran_backward:
            return
        if isinstance(loss, Tensor) and loss.requires_grad and loss.isfinite().all():
            raise refusals.no_backward_pass()

    def measure(
        self, loss: Any, probes: bool, scaler: Any, then_update: bool
    ) -> Measurement | None:
        """Probes around the gradients in `.grad`, whose evaluation the prober has recorded."""
        rule, prober, params = self.rule, self.prober, self.engine.parameters.tensors
        if rule is None:
            return None
        with prober.signals if probes else nullcontext():
            if probes:
                prober.finish_recording()
            if scaler is None and not then_update:  # a framework may keep its own out of sight
                scaler = prober.journal.scaler
            step, reading = self._new_step(loss, scaler), None
            step.updates_next = then_update
            try:
                if probes:
                    reading = rule.measure(step)
                if then_update:
                    rule.update(step, reading)
            finally:
                step.finish()
            self.engine.stats.note_probing(step.has_probed)
            if probes and not rule.probes_every_step(self.memory):
                self.engine.saved.release()
            if then_update:
                self.gradients.note_used(params, step.grads)
            else:
                is_apart = rule.probes and has_peers() and not prober.talks_to_other_ranks
                self._measurement = Measurement(step, params, reading, may_be_averaged=is_apart)
        return self._measurement

    def update(self, loss: Any) -> None:
        """From the gradients in `.grad`, and what `measure` has found out about them."""
        measurement, rule = self.take_measurement(), self.rule
        step = self._new_step(measurement.loss if measurement else loss)
        if rule is None:
            step.update_unchecked()
        elif not rule.probes:
            rule.update(step, None)
        elif measurement and measurement.describes(step.grads):
            measurement.check_edits(self.engine, step.grads)
            rule.update(step, measurement.reading)
            self.gradients.note_used(self.engine.parameters.tensors, step.grads)
        elif step.has_zero_gradient():  # as distributed checkpoints pass, to create the state
            step.is_measured = False
            rule.update(step, None)
        else:
            raise refusals.unmeasured_gradients(rule)
        if self._owns_gradients:
            self.gradients.note_used(self.engine.parameters.tensors, step.grads)
            self._owns_gradients = False

    def take_measurement(self) -> Measurement | None:
        measurement, self._measurement = self._measurement, None
        if measurement is not None:
            measurement.retire()
        return measurement

    def _new_step(self, loss: Any, scaler: Any = None) -> Step:
        return Step(self.engine, self.prober, self._groups, self.memory, loss, scaler)
