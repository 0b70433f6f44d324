"""Records the closure's first evaluation, and replays it as often as a step-size rule asks."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from acss import refusals
from acss.distributed import has_peers
from acss.parameters import Grads, Parameters
from acss.probe.gradients import GradientBackup, Gradients, memory_of
from acss.probe.graph_outputs import copy_gradients_out, has_graph_output
from acss.probe.journal import Journal
from acss.probe.memory import storage_of
from acss.probe.observer import Closure, Observer
from acss.probe.randomness import Draws, Randomness
from acss.probe.repeats import RepeatCheck
from acss.probe.signals import DeferredSignals


class Replay(NamedTuple):
    loss: Any
    grads: Grads
    # It overwrote g, or shared a generator with another thread. `record_again` mends that.
    is_spoiled: bool


class Prober:
    """Keeps what has been learned about the closure. `begin` and `close` enclose one step."""

    def __init__(self, gradients: Gradients, named: list[object]) -> None:
        self._gradients, self._named = gradients, named
        self.journal, self._randomness = Journal(Parameters([])), Randomness()
        self._observer = Observer(self.journal, self._randomness)
        self.seen, self.signals = self._observer.seen, DeferredSignals()
        self.repeat_check = RepeatCheck()
        self.is_replaying = self.was_asked_if_probing = self.was_checked = False
        self._passes: list[tuple[Closure, Draws]] = []
        self._rehearsal_error: Exception | None = None
        self._can_run_eagerly, self._runs_cuda_graph = True, False
        self._has_used_excuse = self._rehearsal_had_gradient = False

    @property
    def talks_to_other_ranks(self) -> bool:
        journal = self.journal
        return bool(self.seen.collectives) or journal.has_wrapper or journal.parameters.is_sharded

    def begin(self, parameters: Parameters, closure: object) -> None:
        """Call before the first evaluation of a step that probes."""
        self.was_asked_if_probing = self.was_checked = self._has_used_excuse = False
        self._rehearsal_had_gradient = False
        self._observer.begin(parameters, closure)
        for thing in self._named:
            self.journal.note_named(thing)

    def close(self) -> None:
        try:
            self._observer.end(self.was_checked)
        finally:
            self.journal.close()
            self._passes, self._rehearsal_error = [], None

    def prepare_for(self, closure: Closure) -> None:
        """What compiled code changes must be known, and copied, before it runs."""
        if self._observer.owes_eager_rehearsal:
            with self.signals:
                self._rehearse_eagerly(partial(self.rehearse, closure))

    def prepare_for_framework(self, model: nn.Module | None, owners: Iterable[object]) -> None:
        """A framework's passes can only be rehearsed afterwards. Until then its model is copied."""
        for owner in owners:
            self.journal.objects.note_container(vars(owner))
        if model is None:
            self._observer.was_late = self._observer.owes_eager_rehearsal
            return
        if self._observer.rehearses or not self.journal.objects.knows(model):
            self.journal.note_module(model)
        if self._observer.owes_eager_rehearsal:
            self.journal.note_untrained_tensors(model.modules())

    def record(self, run: Closure, replay: Closure | None = None) -> Any:
        """Runs one pass of the first evaluation. A replay calls `replay`, or else `run`, for it."""
        draws = self._randomness.start_recording()
        loss = self._observer.run_first(run)
        draws.stop()
        self._passes.append((replay or run, draws))
        if self._observer.rehearses and not self._runs_cuda_graph:
            self._runs_cuda_graph = has_graph_output([loss])
        return loss.clone() if self._runs_cuda_graph and isinstance(loss, Tensor) else loss

    def finish_recording(self) -> None:
        """Call after the first evaluation, and before the weights move."""
        if self._observer.rehearses:
            self._look_for_cuda_graph()
        self._take_gradients_from_graph()
        if self._observer.owes_eager_rehearsal:
            evaluate = partial(self._observer.run_eagerly, self._run_passes)
            self._rehearse_eagerly(partial(self._evaluate_and_undo, evaluate, []))
        if self._rehearsal_error is not None:  # and yet the compiled evaluation has succeeded
            if not self._named:
                raise refusals.cannot_rehearse() from self._rehearsal_error
            self._can_run_eagerly = False
        parameters = self.journal.parameters
        if self._rehearsal_had_gradient and not parameters.having(parameters.grads()):
            raise refusals.does_not_repeat(None)
        if self._observer.has_rehearsed:
            self._gradients.are_overwritten |= self._saw_gradient_memory_reused()

    def _look_for_cuda_graph(self) -> None:
        journal = self.journal
        self._runs_cuda_graph = self._runs_cuda_graph or has_graph_output(
            journal.parameters.grads()
        )
        if self._runs_cuda_graph and not self._observer.runs_compiled:
            # A graph that was captured by hand has no eager form, in which to see what it writes.
            journal.note_untrained_tensors(journal.objects.modules())

    def _take_gradients_from_graph(self) -> None:
        if self._runs_cuda_graph:
            ours = (
                [] if self._has_bucket_views else self._gradients.unbound(self.journal.parameters)
            )
            copy_gradients_out([*ours, *self.journal.leaves.values()])

    @property
    def _has_bucket_views(self) -> bool:
        return self.journal.ddp is not None and self.journal.ddp.gradient_as_bucket_view

    def _saw_gradient_memory_reused(self) -> bool:
        if self._has_bucket_views:
            return True
        memory = memory_of(self.journal.parameters.grads())
        storages = (storage_of(values) for values in memory if values is not None)
        written = {id(span.storage) for span in self.journal.memory.noted}
        # Memory that torch does not own, such as NumPy's, can be overwritten unseen.
        return any(s is not None and (id(s) in written or not s.resizable()) for s in storages)

    def rehearse(self, closure: Closure, records: bool = False) -> None:
        """Watches an evaluation without compilation, and undoes it, draws and all.

        With `records`, it stands for the first evaluation.
        """
        self._randomness.forget_idle_states()  # since these draws are undone for good
        draws = self._randomness.start_recording()
        try:
            replay = self._evaluate_and_undo(partial(self._observer.run_eagerly, closure), [])
            self._rehearsal_had_gradient = bool(self.journal.parameters.having(replay.grads))
        finally:
            draws.stop()
            draws.undo()
        if records:
            self._passes.append((closure, draws))

    def _rehearse_eagerly(self, rehearse: Callable[[], object]) -> None:
        if self._can_run_eagerly:
            try:
                rehearse()
                return
            except Exception as error:
                if not self._observer.runs_compiled:
                    raise
                self._rehearsal_error = error  # it may only lack the memory to run eagerly
        self._observer.trust_named_objects()

    @property
    def needs_check(self) -> bool:
        """Whether this step should see if the closure repeats."""
        is_due = self._observer.rehearses or (self._was_exceptional and not has_peers())
        return is_due and not self.was_checked

    @property
    def _was_exceptional(self) -> bool:
        """Whether the first evaluation did something that no replay can do again."""
        is_inexact = any(draws.is_inexact for _, draws in self._passes)
        return self._observer.was_late or self.journal.initialised_something or is_inexact

    def find_excuse(self) -> bool:
        """After a failed check: whether there is a reason to record again and try once more."""
        doubtful = [generator for _, draws in self._passes for generator in draws.doubtful()]
        for generator in doubtful:
            generator.is_closures = True
        if doubtful:
            return True
        has_excuse = self._was_exceptional and not self._has_used_excuse
        self._has_used_excuse = True
        return has_excuse

    def replay(self, moved: list[Tensor]) -> Replay:
        """Evaluates at the weights as they now are, and then puts everything else back."""
        return self._evaluate_and_undo(partial(self._observer.run_again, self._run_passes), moved)

    def replace_gradients(self, grads: Grads) -> None:
        self._gradients.replace(self.journal.parameters, grads)

    def largest_norm_in_backward(self) -> float:
        """Replays at the unmoved weights, to see how large the terms of the gradient are."""
        if not self._can_run_eagerly:
            return 0.0
        self.seen.backward_norms = norms = list[Tensor]()
        try:
            self._evaluate_and_undo(partial(self._observer.run_eagerly, self._run_passes), [])
        finally:
            self.seen.backward_norms = None
        return max(map(float, norms), default=0.0)

    def record_again(self) -> None:
        """Takes g afresh from a replay, which must be at the unmoved weights."""
        if self._needs_own_generator:
            self._randomness.start_recording()  # which makes that generator
            passes = enumerate(self._passes)
            self._passes = [(partial(self._redraw, at, run), draws) for at, (run, draws) in passes]
        self.journal.parameters.set_grads(self.replay([]).grads)
        self._take_gradients_from_graph()

    @property
    def _needs_own_generator(self) -> bool:
        return self._randomness.needs_stand_in and not (self._observer.runs_compiled or has_peers())

    def _redraw(self, index: int, run: Closure) -> Any:
        draws = self._randomness.start_recording()
        loss = run()
        draws.stop()
        self._passes[index] = run, draws
        return loss

    def _run_passes(self) -> Any:
        losses = [draws.replay(run) for run, draws in self._passes]
        found = [loss for loss in losses if loss is not None]
        return sum(found[1:], found[0]) if found else None

    def _evaluate_and_undo(self, closure: Closure, moved: list[Tensor]) -> Replay:
        journal, parameters = self.journal, self.journal.parameters
        grads = parameters.grads()
        backup = GradientBackup(grads, journal.leaves.values(), self._gradients.are_overwritten)
        torch.clear_autocast_cache()  # an enclosing autocast keeps its casts of the weights
        journal.rewind(moved)
        try:
            self._gradients.clear(parameters)
            self.is_replaying = True
            self.signals.allow_ctrl_c(True)
            with torch.enable_grad():
                loss = closure()
            loss = loss.detach().clone() if isinstance(loss, Tensor) else loss
        finally:
            self.signals.allow_ctrl_c(False)
            self.is_replaying = False
            found = parameters.grads()
            is_whole = backup.rescue(found, {id(span.storage) for span in journal.memory.noted})
            journal.redo()
            parameters.set_grads(grads)
            torch.clear_autocast_cache()
        self._gradients.are_overwritten |= not is_whole
        return Replay(loss, found, not is_whole or self._needs_own_generator)
