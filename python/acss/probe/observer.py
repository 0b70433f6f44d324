"""Decides how closely each evaluation is watched, and learns from what it sees.

Eager code is watched lightly on every probing step, and op by op in a rehearsal. Compiled code
hides its ops: it is rehearsed without compilation, and watched from outside on the steps between.
"""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from acss import refusals
from acss.distributed import has_peers
from acss.parameters import Parameters
from acss.probe import module_watch
from acss.probe.call_watch import CallWatch
from acss.probe.compiled_watch import CompiledWatch
from acss.probe.eager import without_compilation
from acss.probe.journal import Journal
from acss.probe.op_watch import Observations, OpWatch
from acss.probe.randomness import Randomness
from acss.probe.rounding import Rounding
from acss.probe.schedule import RehearsalSchedule, TrainingFlags
from acss.probe.tripwire import Tripwire
from acss_kernels.torch_private import (
    backward_pass_id,
    compiled_call_count,
    compiled_function_count,
)

Closure = Callable[[], Any]
_thread = threading.local()
_POINT_TO_POINT = {"send", "recv_", "recv_any_source_"}


def enclosing_journals() -> list[Journal]:
    """Of the evaluations that are being watched on this thread."""
    return vars(_thread).setdefault("journals", [])


class Observer:
    def __init__(self, journal: Journal, randomness: Randomness) -> None:
        self.seen = Observations(journal, randomness, Rounding())
        self._journal, self._schedule = journal, RehearsalSchedule()
        self._tripwire: Tripwire | None = None
        self._compiled_watch: CompiledWatch | None = None
        self._compiled_functions, self._training_flags = 0, TrainingFlags([])
        self.runs_compiled = False
        # Its gradients come from outside torch, so that there are no calls to watch.
        self._only_hands_over = False
        # About the step in progress:
        self.rehearses = self.has_rehearsed = self._was_rehearsed_eagerly = False
        self.owes_eager_rehearsal = False  # the first evaluation itself cannot be the rehearsal
        self.was_late = False  # the first evaluation changed something before it was noted

    def begin(self, parameters: Parameters, closure: object) -> None:
        journal, schedule = self._journal, self._schedule
        if parameters is not journal.parameters:
            journal.parameters = parameters
            schedule.bring_forward()
        if not has_peers():  # another function may do anything
            schedule.note_situation(getattr(getattr(closure, "func", closure), "__code__", None))
        if self.runs_compiled or journal.has_script:
            schedule.note_situation(self._training_flags.read())
        may_compile = self.runs_compiled
        if not may_compile and compiled_function_count() != self._compiled_functions:
            schedule.bring_forward()
            may_compile = not (schedule.count and has_peers())
        self.rehearses, self.owes_eager_rehearsal = schedule.is_due, schedule.is_due and may_compile
        self.has_rehearsed = self.was_late = False
        self._was_rehearsed_eagerly = False
        self.seen.rounding.in_this_step, self.seen.enclosing_pass = None, backward_pass_id()
        if self.rehearses:
            self._only_hands_over = self.seen.ran_an_op = False
            devices = {param.device for param in parameters.tensors}
            if torch.cuda.is_initialized():  # offloaded parameters are computed with there
                devices.add(torch.device("cuda", torch.cuda.current_device()))
            for device in devices:
                self.seen.randomness.of_device(device)
        journal.begin(self.rehearses)
        if not self.rehearses and self._tripwire and self._tripwire.note_replacements():
            schedule.bring_forward()  # to learn which of its tensors need no copy

    def end(self, was_checked: bool) -> None:
        if not self.has_rehearsed:
            self._schedule.note_probe()
            return
        is_new, parameters = self._journal.learn(self.runs_compiled), self._journal.parameters
        self._only_hands_over = not self.seen.ran_an_op and bool(
            parameters.having(parameters.grads())
        )
        if self.runs_compiled:
            self._tripwire = Tripwire(self._journal)
            self._compiled_watch = self._compiled_watch or CompiledWatch(self.seen)
            self._compiled_watch.note_rehearsal()
        if was_checked:
            # One rank may meet or free modules that others do not, and must not rehearse alone.
            if not (self._schedule.count and has_peers()):
                self._training_flags = TrainingFlags(self._journal.objects.modules())
            self._schedule.note_situation(self._training_flags.read())
            is_new |= not self._schedule.count  # on every rank alike
            self._schedule.note_rehearsal(is_unsettled=is_new and self.runs_compiled)

    def run_first(self, run: Closure) -> Any:
        """One pass of the first evaluation."""
        if self._only_hands_over:
            return run()
        if not (self.runs_compiled or self.owes_eager_rehearsal):
            loss = self._watch(run, every_op=self.rehearses and not self._was_rehearsed_eagerly)
            is_new = bool(self.runs_compiled)
        elif self._tripwire is None or (watch := self._compiled_watch) is None:
            return run()
        else:
            self._tripwire.arm()
            loss = watch.run(run)
            is_new = (self._tripwire.has_tripped(loss) or watch.was_late) and not self.has_rehearsed
            if watch.wants_rehearsal:
                self._schedule.bring_forward()
        self.was_late |= is_new
        # Every rank meets compiled code at once, but only one may have to compile it again.
        if is_new and (self._tripwire is None or not has_peers()):
            self.rehearses = self.owes_eager_rehearsal = True
        return loss

    def run_again(self, run: Closure) -> Any:
        if self._only_hands_over:
            return run()
        if self.runs_compiled:
            return self._compiled_watch.run(run) if self._compiled_watch else run()
        return self._watch(run, every_op=False)

    def run_eagerly(self, run: Closure) -> Any:
        """A rehearsal that is not the first evaluation, and that the caller undoes."""
        self.owes_eager_rehearsal, self._was_rehearsed_eagerly = False, True
        self._compiled_functions = compiled_function_count()
        with without_compilation:
            return self._watch(run, every_op=True)

    def trust_named_objects(self) -> None:
        """Takes the place of an eager rehearsal that cannot be made."""
        self.owes_eager_rehearsal, self.has_rehearsed = False, True

    def _watch(self, run: Closure, every_op: bool) -> Any:
        seen, journals, compiled_calls = self.seen, enclosing_journals(), compiled_call_count()
        has_op_watch = every_op or seen.randomness.stand_in is not None
        journals.append(self._journal)
        try:
            with (
                module_watch.watching_every_use(self._journal)
                if every_op
                else module_watch.watching_calls(self._on_call),
                OpWatch(seen) if has_op_watch else nullcontext(),
                CallWatch(seen, has_op_watch),
            ):
                loss = run()
        finally:
            journals.pop()
            self.runs_compiled |= compiled_call_count() != compiled_calls
        if every_op:
            self.has_rehearsed = True
            seen.rounding.end_rehearsal(self.runs_compiled)
            self._refuse_pipelines()
        return loss

    def _on_call(self, module: nn.Module) -> None:
        if not self._journal.objects.knows(module):
            self._journal.note_module(module)
            # Until the next rehearsal, nobody sees what TorchScript writes.
            scripted = [m for m in module.modules() if isinstance(m, torch.jit.ScriptModule)]
            if scripted:
                self._journal.note_untrained_tensors(scripted)
                self._schedule.bring_forward()

    def _refuse_pipelines(self) -> None:
        """Ranks that send each other activations, but do not train these parameters together."""
        if self.seen.collectives & _POINT_TO_POINT:
            group = self._journal.parameters.process_group(self._journal.ddp)
            if group is None or dist.get_world_size(group) < dist.get_world_size():
                raise refusals.partial_gradient("Pipeline parallelism")
