"""Copies of the tensor memory that a closure writes.

It works on the bytes of storages, so any dtype and strides will do, and putting values back does
not touch a tensor's version counter.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from acss_kernels.native import extension
from acss_kernels.torch_private import foreach_copy

_SMALL = 1 << 18  # bytes that one thread copies faster than a team does
_LIVE, _BEFORE, _AFTER = range(3)


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    """None for a tensor without memory of its own: a sparse, meta, lazy or wrapping one."""
    if not extension.is_plain(tensor) or tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return None
    try:
        storage = tensor.untyped_storage()
        storage.data_ptr()
    except (NotImplementedError, RuntimeError):
        return None
    return storage


class Span(NamedTuple):
    storage: UntypedStorage
    begin: int = 0
    end: int | None = None  # None for all of the storage, whatever its size may become

    @staticmethod
    def of(tensor: Tensor, storage: UntypedStorage) -> "Span":
        if tensor.is_nested or not tensor.numel():
            return Span(storage)
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        begin = int(tensor.storage_offset()) * tensor.itemsize
        end = begin + (last + 1) * tensor.itemsize
        return Span(storage) if end - begin == storage.nbytes() else Span(storage, begin, end)

    def overlaps(self, other: "Span") -> bool:
        return self.begin < (other.end or torch.inf) and other.begin < (self.end or torch.inf)

    def view(self) -> Tensor:
        """The part that still exists."""
        try:
            self.storage.data_ptr()
        except RuntimeError:  # it was an output of a CUDA graph, which has run again
            return torch.empty(0, dtype=torch.uint8, device=self.storage.device)
        size = self.storage.nbytes()
        begin, end = min(self.begin, size), min(self.end or size, size)
        with torch.inference_mode(False):
            empty = torch.empty(0, dtype=torch.uint8, device=self.storage.device)
            return empty.set_(self.storage, begin, (end - begin,))  # type: ignore[call-overload]

    def write(self, values: Tensor) -> None:
        view = self.view()
        view[: len(values)].copy_(values[: len(view)])


class _Batch:
    """Storages that are written on every step, and so are copied together into kept buffers."""

    def __init__(self, storages: list[UntypedStorage]) -> None:
        self.storages, self._sizes = storages, list(map(UntypedStorage.nbytes, storages))
        self._parts: list[tuple[Callable[..., Any], list[list[Tensor]]]] = []
        kinds = defaultdict(list)
        for view in (Span(storage).view() for storage in storages):
            kinds[view.device, view.is_cpu and len(view) < _SMALL].append(view)
        for (_, is_small), live in kinds.items():
            with torch.inference_mode(False):
                versions = [live, *([torch.empty_like(view) for view in live] for _ in range(2))]
            self._parts.append((extension.copy_bytes if is_small else foreach_copy, versions))

    def is_intact(self) -> bool:
        return list(map(UntypedStorage.nbytes, self.storages)) == self._sizes

    def copy(self, source: int, target: int) -> None:
        if not self._parts:
            return
        if self.is_intact():
            for copy, versions in self._parts:
                copy(versions[target], versions[source])
        else:  # a storage has been resized
            for _, versions in self._parts:
                for at, view in enumerate(versions[_LIVE]):
                    span = Span(view.untyped_storage())
                    if target == _LIVE:
                        span.write(versions[source][at])
                    else:
                        versions[target][at] = span.view().clone()
                        self._sizes = []


class _Copies:
    """Values of spans, each dropped with its storage: most gradients that hooks edit are brief."""

    def __init__(self, entries: Iterable[tuple[Span, Tensor]] = ()) -> None:
        self._by_storage = weakref.WeakKeyDictionary[
            UntypedStorage, list[tuple[int, int | None, Tensor]]
        ]()
        self._borrowed: list[UntypedStorage] = []  # whose memory, such as NumPy's, outlives them
        for span, values in entries:
            self.add(span, values)

    def add(self, span: Span, values: Tensor) -> None:
        self._by_storage.setdefault(span.storage, []).append((span.begin, span.end, values))
        if not span.storage.resizable():
            self._borrowed.append(span.storage)

    def has_all_of(self, storage: UntypedStorage) -> bool:
        """Nothing is added after a copy of the whole."""
        return storage in self._by_storage and self._by_storage[storage][-1][1] is None

    def latest_first(self) -> list[tuple[Span, Tensor]]:
        """Spans can overlap. Written back in this order, the earliest has the last word."""
        return [
            (Span(storage, begin, end), values)
            for storage, copies in list(self._by_storage.items())
            for begin, end, values in copies
        ][::-1]


class MemoryLog:
    def __init__(self) -> None:
        self._batch = _Batch([])
        self._learned: list[tuple[weakref.ref[UntypedStorage], int, int | None]] = []
        self._is_batch_current = True
        self._covered_by_batch: frozenset[int] = frozenset()
        self._fresh: set[int] = set()
        self._before = _Copies()  # of what is outside the batch
        self._after: _Copies | None = None  # None outside a replay
        self._apart: list[Span] = []

    def begin(self, is_parameters: Callable[[UntypedStorage], bool]) -> None:
        """Copies what is known to be written. Parameters stay out of the batch: see `rewind`."""
        if not (self._is_batch_current and self._batch.is_intact()):
            self._batch, self._apart = _Batch([]), []  # so that what only they kept alive goes
            self._learned = [entry for entry in self._learned if entry[0]() is not None]
            batched = []
            for reference, begin, end in self._learned:
                if (storage := reference()) is None:
                    continue
                if end is None and not is_parameters(storage):
                    batched.append(storage)
                else:
                    self._apart.append(Span(storage, begin, end))
            self._batch, self._is_batch_current = _Batch(batched), True
            self._covered_by_batch = frozenset(map(id, batched))
        self._batch.copy(_LIVE, _BEFORE)
        for span in self._apart:
            self.note(span)

    def close(self) -> None:
        self._before, self._after, self._fresh = _Copies(), None, set()

    @property
    def noted(self) -> list[Span]:
        """What this step's evaluations wrote, apart from the batch."""
        return [span for span, _ in self._before.latest_first()]

    def learn(self, spans: Iterable[Span]) -> bool:
        """Makes later steps copy these in advance. Returns whether any is new."""
        known = {(id(reference()), begin, end) for reference, begin, end in self._learned}
        new = {key: s for s in spans if (key := (id(s.storage), s.begin, s.end)) not in known}
        self._learned += [(weakref.ref(s.storage), s.begin, s.end) for s in new.values()]
        self._is_batch_current = False
        return bool(new)

    def learned_storages(self) -> set[int]:
        """By id."""
        return {id(reference()) for reference, _, _ in self._learned}

    def note_allocation(self, storage: UntypedStorage) -> None:
        # By address, which no storage that is older than this evaluation can have.
        if storage.resizable() and storage.nbytes():
            self._fresh.add(storage.data_ptr())

    def is_fresh(self, storage: UntypedStorage) -> bool:
        return storage.data_ptr() in self._fresh

    def covers(self, storage: UntypedStorage) -> bool:
        return id(storage) in self._covered_by_batch or self._before.has_all_of(storage)

    def has_copy(self, span: Span) -> bool:
        """Whether it is fresh or noted, so that it needs no other copy."""
        return self.is_fresh(span.storage) or self.covers(span.storage) or span in self.noted

    def note(self, span: Span) -> None:
        """Call before the span is written."""
        if self.covers(span.storage):
            return
        self._before.add(span, values := span.view().clone())
        if self._after is not None:
            self._after.add(span, values)

    def rewind(self, stays: Callable[[Span], bool]) -> None:
        """Notes the values now, and goes back to the first. A span that `stays` is left out."""
        self._fresh = set()
        self._batch.copy(_LIVE, _AFTER)
        before = self._before.latest_first()
        self._after = _Copies((span, span.view().clone()) for span, _ in before)
        for span, values in before:
            if not stays(span):
                span.write(values)
        self._batch.copy(_BEFORE, _LIVE)

    def redo(self) -> None:
        after, self._after, self._fresh = self._after, None, set()
        for span, values in after.latest_first() if after else ():
            span.write(values)
        self._batch.copy(_AFTER, _LIVE)
