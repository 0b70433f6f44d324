"""One step in progress: everything that a step-size rule may ask for."""

import math
from collections.abc import Iterator, Sequence
from operator import is_
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from acss import refusals
from acss.distributed import has_peers, is_dtensor, reduce_over
from acss.engine import Engine, Gradient, Rates
from acss.parameters import Grads
from acss.probe.gradients import memory_of
from acss.probe.prober import Prober
from acss.probe.rounding import coarsest
from acss_kernels.launch import Launch
from acss_kernels.layout import CPU, Action, Status, scalar_device
from acss_kernels.native import extension
from acss_kernels.rules import UpdateRule

Memory = dict[str, Any]
_GPU_LAG = 8
_MOST_CHECKS = 4  # each but the last needs a new excuse


class Step:
    """Sums are float64 tensors of shape (rows, 3) on the device, whose last row is the total."""

    def __init__(
        self,
        engine: Engine,
        prober: Prober,
        groups: list[dict[str, Any]],
        memory: Memory,
        loss: Any,
        scaler: Any = None,
    ) -> None:
        self._engine, self._prober, self._parameters = engine, prober, engine.parameters
        self.groups, self.memory, self.loss = groups, memory, loss
        self.lrs: Rates = [group["lr"] for group in groups]
        self._read_gradient()
        self.is_measured = True  # False for the all-zero gradients that only create state
        self.updates_next = True  # False in acss.measure, after which the gradients may change
        self.has_probed = self._is_displaced = False
        self.last_sums: Tensor | None = None
        self._probe_g: Gradient | None = None
        self._probe_grads: Grads = []
        self._unscale: Tensor | None = None
        self._overflow: Tensor | None = None
        if scaler is not None and scaler.is_enabled():
            self._unscale = 1 / _loss_scale(scaler, self.device)

    def _read_gradient(self) -> None:
        self.grads = self._parameters.grads()
        self._g = self._engine.prepare(self.grads)

    @property
    def tensor_count(self) -> int:
        return len(self.grads)

    @property
    def gradient_count(self) -> int:
        return len(self._parameters.having(self.grads))

    @property
    def update_rule(self) -> UpdateRule:
        return self._engine.rule

    def rows(self) -> Iterator[tuple[Tensor, Tensor | None, int]]:
        """Each parameter, with its gradient and the index of its group."""
        parameters = self._parameters
        return zip(parameters.tensors, self.grads, parameters.group_of_row, strict=True)

    def sample(self, rows: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The same few thousand elements of these rows' weights, and of the gradient that is being
        descended. Every rank gets them all."""
        parameters, sample = self._parameters, self._engine.sample_of(rows, self.device)
        maximized = set()
        if any(group["maximize"] for group in self.groups):
            maximized = {r for r, (*_, g) in enumerate(self.rows()) if self.groups[g]["maximize"]}
        return sample.of(parameters.local(parameters.tensors)), sample.of(self._g.local, maximized)

    @property
    def device(self) -> torch.device:
        """Where the step's scalars live."""
        params = self._parameters.having(self.grads) or self._parameters.tensors
        return scalar_device(params[0].device if params else CPU)

    @property
    def detached_loss(self) -> Any:
        return self.loss.detach() if isinstance(self.loss, Tensor) else self.loss

    def coarsest_dtype(self) -> torch.dtype:
        """What the weights, or any op of the closure, round to. TF32 counts as float16."""
        dtypes = set(extension.attributes(self._parameters.having(self.grads), "dtype"))
        is_single = bool(dtypes & {torch.float32, torch.complex64})
        rounded = coarsest(self._prober.seen.rounding.dtype(), *dtypes)
        return rounded or (torch.float32 if is_single else torch.float64)

    def shared_loss(self, loss: Any) -> Tensor:
        """The loss as a float64 scalar, averaged over the ranks that train together."""
        if loss is None:
            raise refusals.missing_loss()
        if is_dtensor(loss):
            loss = loss.detach().full_tensor()
        loss = (
            loss.detach() if isinstance(loss, Tensor) else torch.tensor(loss, dtype=torch.float64)
        )
        if loss.numel() != 1:
            raise ValueError(f"the closure must return one loss, not shape {tuple(loss.shape)}")
        loss = loss.to(self.device).double().reshape(())
        if (group := self._process_group) is not None:
            loss = reduce_over(group, loss) / dist.get_world_size(group)
        return loss

    @property
    def _process_group(self) -> Any:
        return self._parameters.process_group(self._prober.journal.ddp)

    def has_zero_gradient(self) -> bool:
        return self._engine.is_zero(self.grads)

    def sums(self, per_tensor: bool = False, weights: Sequence[float] | None = None) -> Tensor:
        """The sums of g and the last probe's g′, over all ranks. `weights` are per group."""
        parameters, sums = self._parameters, self._engine.sums(self._g, self._probe_g)
        by_row = None
        if weights is not None and any(weight != 1 for weight in weights):
            by_row = torch.tensor(
                [[weights[g]] for g in parameters.group_of_row], dtype=sums.dtype, device=CPU
            )
            by_row = by_row.to(sums.device, non_blocking=True)
        if parameters.is_sharded:
            sums = parameters.sharding.all_reduce(sums, per_tensor, by_row)
        elif by_row is not None:
            sums = (sums[:-1] * by_row).sum(0, keepdim=True)
        elif not per_tensor:
            sums = sums[-1:]
        if self._unscale is not None:
            sums = sums * self._unscale**2
            self._overflow = ~sums[-1, :2].isfinite().all()
        self.last_sums = sums
        return sums

    def forget_overflow(self) -> None:
        """Keeps the last sums from making a GradScaler skip the step."""
        self._overflow = None

    def probe(
        self, lrs: Rates | None = None, probe_length: Tensor | None = None, normalize: bool = False
    ) -> Any:
        """Evaluates g′ at w − lr·g, or with `normalize` at w − lr·g/‖g‖. Returns the loss there."""
        prober, self.has_probed = self._prober, True
        self._probe_g, self._probe_grads = None, []
        if prober.needs_check and not self._is_displaced:
            self._check_that_it_repeats()
        launch = Launch(Action.PROBE, self._is_displaced, grad_scale=self._unscale)
        launch.probe_length = probe_length
        if normalize:
            launch.r_max, launch.normalize = 1.0, True
            if self._parameters.is_sharded or self._g.sparse_rows or self._unscale is not None:
                launch.sums = self.sums()
            launch.reduces = launch.sums is None
        # Such a move is far below a 16-bit weight's resolution. Added to the low bits, it still
        # carries the right share of the weights over to their next value.
        sums = self._engine.move(launch, self._g, lrs or self.lrs, with_low_bits=normalize)
        self.last_sums = sums if normalize else self.last_sums
        self._is_displaced = True
        replay = prober.replay(moved := self._parameters.having(self.grads))
        is_suspect = bool(moved) and not self._parameters.having(replay.grads)
        if replay.is_spoiled or (is_suspect and not (prober.was_checked or has_peers())):
            self._restore()
            if replay.is_spoiled:
                self._record_again()
            else:
                self._check_that_it_repeats()
            return self.probe(lrs, probe_length, normalize)
        self._probe_grads = replay.grads
        self._probe_g = self._engine.prepare(replay.grads, will_update=False)
        return replay.loss

    def adopt_probe_gradient(self) -> None:
        """Makes the last probe's g′ the step's gradient, in `.grad` too."""
        parameters, found, probe_g = self._parameters, self._probe_grads, self._probe_g
        assert probe_g is not None
        # The update brings back only the weights that it writes.
        moved, updated = parameters.having(self.grads), parameters.having(found)
        is_alike = len(moved) == len(updated) and all(map(is_, moved, updated))
        if self._g.sparse_rows or probe_g.sparse_rows or not is_alike:
            self._restore()
        self._prober.replace_gradients(found)
        self._probe_g, self._probe_grads = None, []
        self._read_gradient()

    def _record_again(self) -> None:
        self._prober.record_again()
        self._read_gradient()

    def _check_that_it_repeats(self) -> None:
        """Evaluates at the unmoved weights. All ranks see the same sums, and so decide alike."""
        prober, difference = self._prober, None
        for _ in range(_MOST_CHECKS):
            replay = prober.replay([])
            if not replay.is_spoiled:
                self._probe_g = self._engine.prepare(replay.grads, will_update=False)
                a, b, _ = self.sums()[0].tolist()
                has_gradient = bool(self._parameters.having(replay.grads))
                self._probe_g, self._overflow, replay = None, None, replay._replace(grads=[])
                # A closure that asks whether it is probing, and then hands over ready gradients,
                # answers for them itself.
                is_handed_over = prober.was_asked_if_probing and not prober.seen.ran_backward
                if is_handed_over or not math.isfinite(a + b):
                    prober.was_checked = is_handed_over or math.isfinite(a)
                    return
                difference = prober.repeat_check.difference(
                    (a, b), self.coarsest_dtype(), self._weight_norm, self._largest_term
                )
                if not difference:
                    prober.was_checked = True
                    return
                difference = difference if has_gradient else None
                if not prober.find_excuse():
                    break
            self._record_again()
        raise refusals.does_not_repeat(difference)

    def _weight_norm(self) -> float:
        parameters = self._parameters
        pairs = zip(parameters.tensors, self.grads, strict=True)
        weights = [None if grad is None else param for param, grad in pairs]
        sums = self._engine.sums(Gradient(parameters.local(weights)))
        if parameters.is_sharded:
            sums = parameters.sharding.all_reduce(sums, per_tensor=False)
        return math.sqrt(sums[-1, 0])

    def _largest_term(self) -> float:
        if (group := self._process_group) is None and has_peers():
            return 0.0  # ranks that average by hand could not agree on it
        norm = torch.tensor(
            self._prober.largest_norm_in_backward(), dtype=torch.float64, device=CPU
        )
        norm = norm if group is None else reduce_over(group, norm) / dist.get_world_size(group)
        return float(norm) * (1 if self._unscale is None else float(self._unscale))

    def update(self, sums: Tensor | None = None, lrs: Rates | None = None, **options: Any) -> None:
        """Runs the update rule from w, unless a sum or a scale is not finite.

        Without `sums` they are taken in the same call. The options are those of
        `acss_kernels.launch.Launch`, such as `lr_scale`, `max_norm` and `r_max`.
        """
        engine, probe_g = self._engine, self._probe_g
        launch = Launch(from_saved=self._is_displaced, **options)
        launch.status = engine.stats.values if self.is_measured else None
        is_irregular = self._g.sparse_rows or (probe_g and probe_g.sparse_rows)
        if sums is None and (self._parameters.is_sharded or is_irregular):
            sums = self.sums(launch.per_tensor)
            launch.measured = sums if probe_g else launch.measured
        launch.sums, launch.reduces = sums, sums is None
        engine.run(launch, self._g, lrs or self.lrs, probe_g=probe_g if sums is None else None)
        self._is_displaced = False
        engine.stats.review_step(engine.eps_norm)

    def update_unchecked(self) -> None:
        """The plain update rule: as in torch.optim, nothing looks at the gradient first."""
        self._engine.run(Launch(status=self._engine.stats.values), self._g, self.lrs)

    @property
    def lag(self) -> int:
        """How many steps later `figures_for_later` may be read without holding up a GPU."""
        return 0 if self._engine.stats.values.is_cpu else _GPU_LAG

    def figures_for_later(self) -> Any:
        """The update's ‖g‖ and ‖g − g′‖, as a list or as something with `tolist()`."""
        return self._engine.stats.norms_for_later()

    def was_taken(self) -> bool:
        """Whether the update was not skipped. It waits for the device."""
        return self._engine.stats.values.tolist()[Status.SKIP_STREAK] == 0

    def finish(self) -> None:
        """Undoes whatever is left of a probe, also after an exception."""
        self._restore()
        if self._overflow is not None:
            self._report_overflow(self._overflow)

    def _restore(self) -> None:
        if self._is_displaced:
            launch = Launch(Action.RESTORE, from_saved=True)
            self._engine.move(launch, self._g, [0.0] * len(self.lrs))
            self._is_displaced = False

    def _report_overflow(self, overflow: Tensor) -> None:
        """GradScaler looks only at g, so an overflow in g′ is copied there for it to back off."""
        status = self._engine.stats.values
        status[Status.SKIPPED] += overflow.to(status.device)
        for values in memory_of(self.grads):
            if values is not None and values.numel():
                first = values.detach().as_strided((), ())
                first.masked_fill_(overflow.to(first.device), torch.inf)
                return


def _loss_scale(scaler: Any, device: torch.device) -> Tensor:
    if device.type == "cpu":  # `scale` would copy a GPU's value here without waiting for it
        return torch.tensor(scaler.get_scale(), dtype=torch.float64, device=device)
    return scaler.scale(torch.ones((), device=device)).double()
