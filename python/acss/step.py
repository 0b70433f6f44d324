"""One step in progress: everything that a step-size rule may ask for."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from operator import or_
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from acss import precision
from acss.distributed import is_dtensor, local_part, reduce_over
from acss.interrupts import DeferredInterrupt
from acss.probe import Rewind
from acss_kernels import ops
from acss_kernels import table as t
from acss_kernels.rules import SGD
from acss_kernels.table import Launch, Operands, Ratio

if TYPE_CHECKING:
    from acss.optimizer import FusedOptimizer

Rates = Sequence[float | Tensor]  # a learning rate for each group
_NO_RATIO = Ratio()
_bump_versions = torch.autograd.graph.increment_version


class Step:
    """Sums are float64 tensors of shape (rows, 3) on the device, whose last row is the total."""

    def __init__(self, optimizer: "FusedOptimizer", loss: Any, scaler: Any = None) -> None:
        self._optimizer = optimizer
        self._roster = roster = optimizer._current_roster()
        self.groups = optimizer.param_groups
        self.memory = optimizer._memory
        self.lrs: Rates = [group["lr"] for group in self.groups]
        self.loss = loss
        self.grads = roster.grads()
        self._moved = roster.having(self.grads)
        self.is_measured = True  # False for the all-zero gradients that only create state
        self.updates_next = True  # False in acss.measure, after which the gradients may change
        self._params = roster.local(roster.params)
        self._local_grads = roster.local(self.grads)
        self._probe_grads: list[Any] | None = None
        self._replay: tuple[Callable[[], Any], Rewind, DeferredInterrupt] | None = None
        self.has_probed = self._is_displaced = False
        self._options = [optimizer.update_rule.options(group) for group in self.groups]
        self._unscale: Tensor | None = None
        self._overflow: Tensor | None = None
        if scaler is not None and scaler.is_enabled():
            self._unscale = 1 / scaler.scale(torch.ones((), device=self.device)).double()

    @property
    def device(self) -> torch.device:
        """Where the step's scalars live."""
        params = self._moved or self._params
        return t.scalar_device(params[0].device if params else t.CPU)

    @property
    def detached_loss(self) -> Any:
        return self.loss.detach() if isinstance(self.loss, Tensor) else self.loss

    @cached_property
    def dtypes(self) -> set[torch.dtype]:
        return {grad.dtype for grad in self._local_grads if grad is not None}

    def coarsest_dtype(self) -> torch.dtype:
        """bfloat16 or float16 if weights or autocast round to it, and otherwise float32."""
        for dtype in t.HALF_DTYPES:
            if dtype in self.dtypes:
                return dtype
        if torch.float32 not in self.dtypes:  # autocast leaves float64 alone
            return torch.float32
        prober, roster = self._optimizer._prober, self._roster
        if prober.autocast_dtype is None:
            group = roster.process_group if roster.is_sharded else None
            prober.autocast_dtype = precision.autocast_dtype(
                self.loss, self._local_grads, self.device, group
            )
        return prober.autocast_dtype or torch.float32

    def shared_loss(self, loss: Any) -> Tensor:
        """The loss as a float64 scalar, averaged over the ranks that train together."""
        if loss is None:
            raise RuntimeError(
                f"{self._optimizer.step_size} needs the loss: pass step() or acss.measure() a "
                "closure that returns it. Under Lightning add acss.lightning.ProbeCallback(); "
                "with Hugging Face use acss.transformers.Trainer."
            )
        if is_dtensor(loss):
            loss = loss.detach().full_tensor()
        loss = (
            loss.detach() if isinstance(loss, Tensor) else torch.tensor(loss, dtype=torch.float64)
        )
        if loss.numel() != 1:
            raise ValueError(f"the closure must return one loss, not shape {tuple(loss.shape)}")
        loss = loss.to(self.device).double().reshape(())
        if (group := self._roster.process_group) is not None:
            loss = reduce_over(group, loss) / dist.get_world_size(group)
        return loss

    def loss_if_shared(self) -> float | None:
        """The finite loss, if there is one and every rank that may share the weights agrees."""
        is_scalar = isinstance(self.loss, int | float) or (
            isinstance(self.loss, Tensor) and self.loss.numel() == 1
        )
        # Ranks without DDP or DTensor may be averaging their gradients by hand.
        has_peers = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        if not is_scalar or (has_peers and self._roster.process_group is None):
            return None
        return loss if math.isfinite(loss := float(self.shared_loss(self.loss))) else None

    def has_zero_gradient(self) -> bool:
        return self._roster.are_zero(self.grads, self._optimizer.backend)

    def sums(self, per_tensor: bool = False, weights: Sequence[float] | None = None) -> Tensor:
        """The sums of g and the last probe's g′, over all ranks. `weights` are per group."""
        roster = self._roster
        sums = ops.sums(self._local_grads, self._probe_grads, self._optimizer.backend)
        by_row = None
        if weights is not None and any(weight != 1 for weight in weights):
            by_row = sums.new_tensor([[weights[group]] for group in roster.group_of_row])
        if roster.is_sharded:
            sums = roster.sharding.all_reduce(sums, per_tensor, by_row)
        elif by_row is not None:
            sums = (sums[:-1] * by_row).sum(0, keepdim=True)
        elif not per_tensor:
            sums = sums[-1:]
        if self._unscale is not None:
            sums = sums * self._unscale**2
            self._overflow = ~sums[-1, :2].isfinite().all()
        return sums

    def forget_overflow(self) -> None:
        """Keeps the last sums from making a GradScaler skip the step."""
        self._overflow = None

    def allow_probes(
        self, closure: Callable[[], Any], rewind: Rewind, interrupt: DeferredInterrupt
    ) -> None:
        self._replay = closure, rewind, interrupt

    def probe(
        self,
        lrs: Rates | None = None,
        lr_scale: Tensor | None = None,
        grad_scale: float = 1.0,
        along_update: bool = False,
    ) -> Any:
        """Evaluates g′ at w − lr·g, or where the update rule would go. Returns the loss there."""
        assert self._replay is not None, "only StepSize.measure may probe"
        closure, rewind, interrupt = self._replay
        prober, roster = self._optimizer._prober, self._roster
        self._probe_grads = None
        roster.clear_grads(roster.params if self.has_probed else self.grads)
        if not self.has_probed:
            self.has_probed = True
            self._local_grads = []  # so that each copy frees its original
            try:
                prober.secure(self.grads, roster.is_sharded)
            finally:
                self._local_grads = roster.local(self.grads)
            prober.saved.acquire()
        rule = self._optimizer.update_rule if along_update else SGD
        launch = Launch(rule.index, t.PROBE, self._is_displaced, lr_scale=lr_scale)
        launch.grad_scale = self._unscale
        if grad_scale != 1:
            unscale = 1 if self._unscale is None else self._unscale
            launch.grad_scale = torch.tensor(grad_scale, dtype=torch.float64) * unscale
        ops.apply(self._operands(lrs, along_update, True), launch, self._optimizer.backend)
        self._is_displaced = True
        _bump_versions(self._moved)
        loss, probe_grads = prober.evaluate(closure, rewind, self.grads, interrupt)
        self._probe_grads = roster.local(probe_grads)
        return loss.detach() if isinstance(loss, Tensor) else loss

    def update(
        self,
        sums: Tensor | None = None,
        ratio: Ratio = _NO_RATIO,
        lrs: Rates | None = None,
        max_norm: float = 0.0,
        lr_scale: Tensor | None = None,
        paired: bool = False,
    ) -> Tensor | None:
        """Runs the update rule from w, unless a sum or a factor is not finite.

        Without `sums` they are taken in the same kernel call. `paired` says that the given sums
        describe a g′. A `max_norm` clips g. Returns the sums, or None if the step is known to
        have been skipped.
        """
        optimizer = self._optimizer
        paired = paired or (sums is None and self._probe_grads is not None)
        if sums is None and self._roster.is_sharded:
            sums = self.sums(ratio.per_tensor)
        launch = Launch(
            *(optimizer.update_rule.index, t.UPDATE, self._is_displaced, paired, ratio),
            *(sums, None, lr_scale, optimizer._stats.values, max_norm),
        )
        operands = self._operands(lrs, True, self._is_displaced)
        if sums is None:
            operands.columns[t.PROBE_GRAD] = self._probe_grads
            sums = ops.fused(operands, launch, optimizer.backend)
        else:
            ops.apply(operands, launch, optimizer.backend)
        self._is_displaced = False
        _bump_versions(self._moved)
        return None if optimizer._stats.review_step() else sums

    def update_unchecked(self) -> None:
        """The plain update rule: as in torch.optim, nothing looks at the gradient first."""
        optimizer = self._optimizer
        launch = Launch(optimizer.update_rule.index, stats=optimizer._stats.values)
        ops.apply(self._operands(None, True, False), launch, optimizer.backend)
        _bump_versions(self._moved)

    def finish(self) -> None:
        """Undoes whatever is left of a probe, also after an exception."""
        optimizer = self._optimizer
        if self._is_displaced:
            launch = Launch(SGD.index, t.RESTORE, from_saved=True)
            ops.apply(self._operands([0.0] * len(self.lrs), False, True), launch, optimizer.backend)
            _bump_versions(self._moved)
        if self.has_probed:
            assert optimizer.step_size is not None
            self._roster.set_grads(self.grads)
            optimizer._prober.weights_moved()
            optimizer._prober.saved.release(keep_on_cpu=optimizer.step_size.probes_every_step)
        if self._overflow is not None:
            self._report_overflow(self._overflow)

    def _report_overflow(self, overflow: Tensor) -> None:
        """GradScaler looks only at g, so an overflow in g′ is copied there for it to back off."""
        self._optimizer._prober.take_versions()  # which this outdates
        stats = self._optimizer._stats.values
        stats[t.SKIPPED] += overflow.to(stats.device)
        for grad in map(local_part, self.grads):
            if grad is not None and (values := grad._values() if grad.is_sparse else grad).numel():
                first = values.detach().as_strided((), ())
                first.masked_fill_(overflow.to(first.device), torch.inf)
                return

    def _operands(self, lrs: Rates | None, with_rule: bool, with_saved: bool) -> Operands:
        optimizer, roster = self._optimizer, self._roster
        rule, saved = optimizer.update_rule, optimizer._prober.saved
        columns: list[Any] = [self._params, self._local_grads, *[None] * 8]
        if with_saved:
            columns[t.SAVED] = saved.views
        groups = [
            t.make_group(size, rule.used_columns(options), lr, options)
            if with_rule
            else t.make_group(size, t.WEIGHT_COLUMNS, lr, options[:1])
            for size, lr, options in zip(roster.sizes, lrs or self.lrs, self._options, strict=True)
        ]
        if with_rule:
            used = reduce(or_, [group.used for group in groups])
            optimizer._store.fill(columns, optimizer.state, roster, used)

        def repair(operands: Operands, rows: Sequence[int]) -> None:
            if with_saved and not self._is_displaced:
                saved.repair(operands, rows)
            if with_rule:
                optimizer._store.repair(operands, rows, optimizer.state, roster, self.groups)

        return Operands(columns, groups, repair, rule.takes_sparse)
