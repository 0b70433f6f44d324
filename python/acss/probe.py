"""Evaluates the closure again so that it leaves no trace, and keeps g and w safe meanwhile."""

import weakref
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acss.distributed import local_part
from acss.interrupts import DeferredInterrupt
from acss.modules import BufferSnapshot, ModuleWatch
from acss.randomness import RandomState
from acss.roster import Grads, Roster
from acss_kernels.state import advise_huge_pages, dense_strides, flat_views, has_strides
from acss_kernels.table import GRAD, PARAM, SAVED, Operands

_device = attrgetter("device")
_storage_users = torch._C._storage_Use_Count


class Rewind(NamedTuple):
    """How things stood before the first evaluation."""

    random: RandomState
    buffers: BufferSnapshot


class SavedWeights:
    """The copy of the weights: views of flat buffers whose memory can be given back."""

    def __init__(self, count: int) -> None:
        self.views: list[Any] = [None] * count
        self._storages: list[tuple[torch.UntypedStorage, int]] = []

    def acquire(self) -> None:
        for storage, size in self._storages:
            if storage.nbytes() != size:
                storage.resize_(size)
                advise_huge_pages(storage)

    def release(self, keep_on_cpu: bool) -> None:
        """A GPU's caching allocator hands memory back for free; the CPU's must fault it in."""
        for storage, _ in self._storages:
            if not (keep_on_cpu and storage.device.type == "cpu"):
                storage.resize_(0)

    def repair(self, operands: Operands, rows: Sequence[int]) -> None:
        params, grads = operands.columns[PARAM], operands.columns[GRAD]
        rows = [r for r in rows if grads[r] is not None and not _fits(self.views[r], params[r])]
        if rows:
            for row, view in zip(rows, flat_views([params[r] for r in rows], SAVED), strict=True):
                self.views[row] = view
            storages = (view.untyped_storage() for view in self.views if view is not None)
            self._storages = [(s, s.nbytes()) for s in {id(s): s for s in storages}.values()]


def _fits(view: Tensor | None, param: Tensor) -> bool:
    return (
        view is not None
        and (view.shape, view.dtype, view.device) == (param.shape, param.dtype, param.device)
        and has_strides(view, dense_strides(param))
    )


class Prober:
    def __init__(self) -> None:
        self.evaluating = False
        self.saved = SavedWeights(0)
        self.autocast_dtype: torch.dtype | None = None  # float32 once known to be off
        self._watch: ModuleWatch | None = None
        self._accelerators: list[torch.device] = []
        # Whether the closure writes each gradient into the same tensor. None until seen.
        self._reuses_grads: bool | None = None
        self._originals: list[tuple[weakref.ref[Tensor], int]] = []
        self._versions: list[int] = []
        self._confirmed: list[int] | None = None

    @property
    def watch(self) -> ModuleWatch:
        assert self._watch is not None
        return self._watch

    def mark(self, roster: Roster) -> Rewind:
        if self._watch is None or self._watch.roster is not roster:
            self._watch, self.saved = ModuleWatch(roster), SavedWeights(len(roster.params))
        self._accelerators = []
        if torch.accelerator.current_accelerator() is not None:
            devices = set(map(_device, roster.params))
            if torch.cuda.is_initialized():  # offloaded parameters are computed with there
                if torch.cuda.is_current_stream_capturing():
                    raise RuntimeError("a probing step cannot be captured; torch.ops.acss can")
                devices.add(torch.device("cuda", torch.cuda.current_device()))
            self._accelerators = [d for d in devices if d.type not in ("cpu", "meta")]
        return Rewind(self.random_state(), self._watch.buffers_read_by_forward())

    def random_state(self) -> RandomState:
        return RandomState(self._accelerators)

    def secure(self, grads: Grads, is_sharded: bool) -> None:
        """Replaces each gradient that the next evaluation might overwrite by a copy.

        DDP's buckets and CUDA graphs show as other users of the storage. A closure that reuses
        the tensors themselves shows only afterwards, so the first probe copies them all.
        """
        if self._reuses_grads is None:
            self._originals = [(weakref.ref(g), g._version) for g in grads if g is not None]
        copies_all = self._reuses_grads is not False
        for row, grad in enumerate(grads):
            if grad is None:
                continue
            local = local_part(grad) if is_sharded else grad
            # The storage's own users are the tensor and the handle made here.
            if copies_all or local.is_sparse or _storage_users(local.untyped_storage()._cdata) > 2:
                grads[row] = grad.detach().clone()
        self._versions = [grad._version for grad in grads if grad is not None]

    def evaluate(
        self, closure: Callable[[], Any], rewind: Rewind, grads: Grads, interrupt: DeferredInterrupt
    ) -> tuple[Any, Grads]:
        """The loss and gradients at the weights as they now are. The caller clears `.grad`."""
        roster, after = self.watch.roster, self.random_state()
        self.weights_moved()
        self._confirmed, undo = None, self.watch.guard(closure)
        try:
            rewind.random.restore()
            rewind.buffers.restore()
            self.evaluating = True
            try:
                interrupt.open()
                with torch.enable_grad():
                    loss = closure()
            finally:
                interrupt.is_open = False
        finally:
            self.evaluating = False
            undo()
            after.restore()
        probe_grads = roster.grads()
        self._check_not_overwritten(grads, probe_grads)
        return loss, probe_grads

    def take_versions(self) -> list[int] | None:
        """The first gradients' version counters, if the last probe has just confirmed them."""
        confirmed, self._confirmed = self._confirmed, None
        return confirmed

    def weights_moved(self) -> None:
        torch.clear_autocast_cache()
        self.watch.reshard()

    def _check_not_overwritten(self, grads: Grads, probe_grads: Grads) -> None:
        if self._reuses_grads is None:
            handed_over = set(map(id, probe_grads))
            self._reuses_grads = any(
                (grad := reference()) is not None
                and (grad._version != version or id(grad) in handed_over)
                for reference, version in self._originals
            )
            self._originals = []
        elif [grad._version for grad in grads if grad is not None] == self._versions:
            self._confirmed = self._versions
        else:
            self._reuses_grads = True
            raise RuntimeError(
                "The closure overwrote its first gradient during the probe, which it had not done "
                "before. Nothing was updated. Gradients are copied from now on: repeat the step."
            )
