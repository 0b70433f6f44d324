"""Notices afterwards that compiled code, which cannot be watched, has done something new."""

from typing import Any

from torch import Tensor, nn

from acss.probe.call_watch import leaves_behind
from acss.probe.journal import Journal, own_tensors, parts_with_memory
from acss.probe.objects import Attributes
from acss_kernels.native import extension
from acss_kernels.torch_private import VERSION, compilation_count


class Tripwire:
    def __init__(self, journal: Journal) -> None:
        """Call after a rehearsal. It covers the known modules' tensors that were only read."""
        self._journal = journal
        written = journal.lasting | journal.memory.learned_storages()
        self._tensors = [
            part
            for module in journal.objects.modules()
            for tensor in own_tensors(module)
            for part, storage in parts_with_memory(tensor)
            if not (id(storage) in written or part.is_inference())
        ]
        self._attributes = Attributes(journal.objects.modules())
        self.arm()

    def note_replacements(self) -> bool:
        """Call before an evaluation. Compiled code takes a module or a tensor that has replaced
        another without being compiled again. Returns whether any is a module."""
        journal, has_module = self._journal, False
        for thing in list(self._attributes.newcomers()):
            if isinstance(thing, nn.Module):
                journal.note_named(thing)
                has_module = True
            elif isinstance(thing, Tensor) and not thing.requires_grad:
                journal.note_any_change(thing)
        return has_module

    def arm(self) -> None:
        self._versions = extension.attributes(self._tensors, VERSION)
        self._compilations = compilation_count()

    def has_tripped(self, loss: Any) -> bool:
        """What it finds is noted as it is now, so that at least the probe leaves no trace."""
        journal, versions = self._journal, extension.attributes(self._tensors, VERSION)
        is_new = compilation_count() != self._compilations or versions != self._versions
        if versions != self._versions:
            for tensor, before, now in zip(self._tensors, self._versions, versions, strict=True):
                if now != before:
                    journal.note_late_write(tensor)
        leaves = leaves_behind([loss]) if isinstance(loss, Tensor) else []
        for leaf in extension.unknown_leaves(leaves, {}, journal.parameters.by_id, journal.leaves):
            journal.note_leaf(leaf)
            is_new |= isinstance(leaf, nn.Parameter)
        return is_new
