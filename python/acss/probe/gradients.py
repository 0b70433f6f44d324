"""Looks after `.grad`: clears old gradients, and keeps g safe while the closure runs again."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acss import refusals
from acss.distributed import local_part
from acss.parameters import Grads, Parameters
from acss.probe.memory import storage_of
from acss_kernels.native import extension
from acss_kernels.torch_private import VERSION, stored_values


def memory_of(grads: Grads) -> Grads:
    """For each gradient, the plain tensor that holds its values on this rank."""
    if extension.all_plain(grads):
        return grads
    local = map(local_part, grads)
    return [stored_values(each) if each is not None and each.is_sparse else each for each in local]


def versions_of(grads: Grads, memory: Grads) -> list[Any]:
    """What changes when a gradient is edited in place, or a DTensor's shard is."""
    versions = extension.attributes(grads, VERSION)
    if memory is grads:
        return versions
    inner = extension.attributes(memory, VERSION)
    return [
        a if g is m else (a, b) for g, m, a, b in zip(grads, memory, versions, inner, strict=True)
    ]


class Fingerprints(NamedTuple):
    """Tells gradients again without keeping them alive. The weak references are to storages,
    because `torch.utils.swap_tensors` refuses a tensor that has one."""

    params: list[Tensor]
    storages: list[Any]
    versions: list[Any]

    @staticmethod
    def of(params: list[Tensor], grads: Grads) -> "Fingerprints":
        memory = memory_of(grads)
        return Fingerprints(
            params, extension.storage_references(memory), versions_of(grads, memory)
        )

    def by_parameter(self) -> dict[int, tuple[Any, Any]]:
        pairs = zip(self.storages, self.versions, strict=True)
        return dict(zip(map(id, self.params), pairs, strict=True))


def _is_zero(grad: Tensor) -> bool:
    return not memory_of([grad])[0].any()


def _owns_its_storage(grad: Tensor) -> bool:
    storage = storage_of(grad)
    return storage is None or storage.nbytes() <= grad.nbytes


class Gradients:
    def __init__(self) -> None:
        self._old = [Fingerprints([], [], [])]  # the gradients that may be dropped
        # Rows whose `.grad` is a tensor that the user bound, and may be a view of their buffer.
        self._bound_rows: list[int] = []
        self.are_overwritten = False  # by the next evaluation, so that g must be copied first

    def note_used(self, params: list[Tensor], grads: Grads) -> None:
        self._old = [Fingerprints.of(params, grads)]

    def note_inherited(self, params: Iterable[Tensor]) -> None:
        """Gradients that are older than the optimizer are dropped too, unless they are views."""
        if found := [p for p in params if p.grad is not None and _owns_its_storage(p.grad)]:
            self._old.append(Fingerprints.of(found, extension.attributes(found, "grad")))

    def unbound(self, parameters: Parameters) -> list[Tensor]:
        """The parameters whose `.grad` may be replaced by another tensor."""
        bound = set(self._bound_rows)
        return [param for row, param in enumerate(parameters.tensors) if row not in bound]

    def clear(self, parameters: Parameters) -> None:
        if not self._bound_rows:
            parameters.set_grads(None)
            return
        bound = set(self._bound_rows)
        for row, param in enumerate(parameters.tensors):
            self._clear_one(param, row in bound)

    @staticmethod
    def _clear_one(param: Tensor, is_bound: bool) -> None:
        if is_bound and param.grad is not None and not param.grad.requires_grad:
            param.grad.zero_()
        else:
            param.grad = None

    @torch.no_grad()
    def replace(self, parameters: Parameters, grads: Grads) -> None:
        """A `.grad` that may be a view of somebody's buffer stays that view."""
        if self.are_overwritten:
            grads = list(grads)
            for row, (old, new) in enumerate(zip(parameters.grads(), grads, strict=True)):
                if old is None or old.is_sparse or 0 in memory_of([old])[0].stride():
                    continue
                if new is not None or row in self._bound_rows:
                    grads[row] = old.zero_() if new is None else old.copy_(new)
        parameters.set_grads(grads)

    def drop_old(
        self, parameters: Parameters, was_converted: Callable[[int, Tensor], bool]
    ) -> list[int]:
        """Clears the gradients that a step has used. Returns the rows that hold others."""
        grads = parameters.grads()
        if not parameters.having(grads):
            self._bound_rows = []
            return []
        now = Fingerprints.of(parameters.tensors, grads)
        if now.params is self._old[0].params and now[1:] == self._old[0][1:]:
            self.clear(parameters)
            return []
        old = {key: each for prints in self._old for key, each in prints.by_parameter().items()}
        bound, others = set(self._bound_rows), []
        for row, (param, *mark) in enumerate(zip(*now, strict=True)):
            before = old.get(id(param), (None, None))
            if grads[row] is None:
                continue
            if before == tuple(mark) or (before[0] is not None and was_converted(row, param)):
                self._clear_one(param, row in bound)
            else:
                others.append(row)
        return others

    def run_expecting_to_clear(
        self, closure: Callable[[], Any], parameters: Parameters, rows: list[int]
    ) -> Any:
        """Gradients from outside are no part of g′, so they are refused unless the closure clears
        them before it adds its own, as a GAN's discriminator step does."""
        if not rows:
            return closure()
        params = parameters.tensors
        originals: Grads = parameters.grads()
        # The closure sees aliases, so that it shows when it binds the very same tensor again.
        aliases, is_cleared = {row: originals[row].detach() for row in rows}, dict[int, bool]()

        def before_accumulating(row: int, _: Tensor | None = None) -> None:
            if row not in is_cleared:
                is_cleared[row] = params[row].grad is not aliases[row] or _is_zero(aliases[row])

        with ExitStack() as hooks:
            for row in rows:
                params[row].grad = aliases[row]
                if params[row].requires_grad and not parameters.is_sharded:
                    hook = partial(before_accumulating, row)
                    hooks.enter_context(params[row].register_hook(hook))
                elif _is_zero(aliases[row]):
                    is_cleared[row] = True
            loss = closure()
        kept = [row for row in rows if params[row].grad is aliases[row]]
        for row in rows:
            before_accumulating(row)
        for row in kept:
            params[row].grad = originals[row]
        if not all(is_cleared.values()):
            raise refusals.outside_gradients()
        self._bound_rows = sorted({*self._bound_rows, *kept})
        self.are_overwritten |= bool(kept)
        return loss


class GradientBackup:
    """Holds g, and other leaves' gradients, through one more evaluation."""

    def __init__(self, grads: Grads, others: Iterable[Tensor], copies: bool) -> None:
        self._grads, self._memory = grads, memory_of(grads)
        self._versions = versions_of(grads, self._memory)
        self._copies: list[tuple[Tensor, Tensor]] | None = None
        if copies:
            everything = (*self._memory, *memory_of(extension.attributes(list(others), "grad")))
            # Nothing can write a tensor whose elements share memory.
            writable = (t for t in everything if t is not None and 0 not in t.stride())
            self._copies = [(tensor, tensor.detach().clone()) for tensor in writable]

    def rescue(self, found: Grads, undone: set[int]) -> bool:
        """Moves the new gradients out of memory that is about to be put back, and puts g back.

        `undone` has the ids of the storages that the journal will put back. Returns False if
        g has been overwritten, and there was no copy.
        """
        if self._copies is None:
            is_intact = versions_of(self._grads, self._memory) == self._versions
            if not is_intact or extension.any_same_address(self._memory, memory_of(found)):
                return False
            if not undone:
                return True
        copies, self._copies = self._copies or [], None
        reused = {tensor.data_ptr() for tensor, _ in copies}
        for row, values in enumerate(memory_of(found)):
            if values is not None and (
                values.data_ptr() in reused or id(storage_of(values)) in undone
            ):
                found[row] = found[row].detach().clone()
        with torch.no_grad():
            while copies:
                tensor, values = copies.pop()
                tensor.copy_(values)
        return True
