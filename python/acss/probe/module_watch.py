"""Sees which modules an evaluation uses, on this thread."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from acss.probe import call_events
from acss.probe.journal import Journal
from acss_kernels.torch_private import never_compiled


def watching_calls(on_call: Callable[[nn.Module], None]) -> RemovableHandle:
    thread = threading.get_ident()

    def hook(module: nn.Module, inputs: object) -> None:
        if not torch.compiler.is_compiling() and threading.get_ident() == thread:
            on_call(module)

    return nn.modules.module.register_module_forward_pre_hook(hook)


class _EveryUse(call_events.Listener):
    def __init__(self, journal: Journal) -> None:
        super().__init__()
        self._journal = journal
        self.built: list[nn.Module] = []

    @never_compiled
    def use(self, thing: Any) -> None:
        journal, self.ignored[id(thing)] = self._journal, thing
        if isinstance(thing, torch.amp.GradScaler):
            journal.scaler = thing
        elif isinstance(thing, torch.optim.Optimizer):  # whose first step makes its state
            journal.objects.note_container(vars(thing).get("state", {}))
        # Going back to the middle of its constructor would break a module that is being built.
        elif "_modules" not in vars(thing):
            self.built.append(thing)
        elif not journal.objects.knows(thing):
            journal.note_module(thing)


@contextmanager
def watching_every_use(journal: Journal) -> Iterator[None]:
    """For a rehearsal. A module can be used through any of its methods, which no hook sees."""
    unsubscribe = call_events.subscribe(uses := _EveryUse(journal))
    try:
        with uses:
            yield
    finally:
        unsubscribe()
    whole = (module for module in uses.built if "_modules" in vars(module))
    journal.initialised_something |= any(next(m.parameters(), None) is not None for m in whole)
