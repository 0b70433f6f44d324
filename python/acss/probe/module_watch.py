"""Sees which modules an evaluation uses, on this thread."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from acss.probe.journal import Journal
from acss_kernels.native import extension


def watching_calls(on_call: Callable[[nn.Module], None]) -> RemovableHandle:
    thread = threading.get_ident()

    def hook(module: nn.Module, inputs: object) -> None:
        if not torch.compiler.is_compiling() and threading.get_ident() == thread:
            on_call(module)

    return nn.modules.module.register_module_forward_pre_hook(hook)


@contextmanager
def watching_every_use(journal: Journal) -> Iterator[None]:
    """For a rehearsal. A module can be used through any of its methods, which no hook sees."""
    built: list[nn.Module] = []

    def on_use(module: Any) -> None:
        if isinstance(module, torch.amp.GradScaler):
            journal.scaler = module
        elif isinstance(module, torch.optim.Optimizer):  # whose first step makes its state
            journal.objects.note_container(vars(module).get("state", {}))
        # Going back to the middle of its constructor would break a module that is being built.
        elif "_modules" not in vars(module):
            built.append(module)
        elif not journal.objects.knows(module):
            journal.note_module(module)

    with extension.MethodWatch((nn.Module, torch.optim.Optimizer, torch.amp.GradScaler), on_use):
        yield
    whole = (module for module in built if "_modules" in vars(module))
    journal.initialised_something |= any(next(m.parameters(), None) is not None for m in whole)
