"""Watches an evaluation that runs compiled code, without having that code compiled again.

A `Handover` covers everything but the compiled graphs. Nothing sees their ops, so whatever the last
rehearsal did not meet is copied before the code that can reach it runs.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from acss.probe import call_events
from acss.probe.handover import Handover
from acss.probe.journal import parts_with_memory, tensors_in
from acss.probe.memory import storage_of
from acss.probe.objects import Modules, add_weakly
from acss.probe.op_watch import Observations
from acss.probe.reach import Path, follow, paths_from
from acss_kernels.torch_private import VERSION, is_compiler_at_work, never_compiled


@dataclass
class _Reach:
    """Of one piece of compiled code. It has no branches, so its first run shows what it writes."""

    modules: list[Path] = field(default_factory=list)
    written: list[Path] = field(default_factory=list)
    writes_parameters: bool = False


def _held_tensors(module: nn.Module) -> Iterator[Tensor]:
    """Its parameters and buffers are in dicts among its attributes."""
    for value in vars(module).values():
        yield from tensors_in(list(value.values()) if isinstance(value, dict) else value)


def _mark(tensor: Tensor) -> object:
    """It changes with a write, and with `tensor.data = ...`, which keeps the version."""
    return getattr(tensor, VERSION), storage_of(tensor)


class CompiledWatch(call_events.Listener):
    def __init__(self, seen: Observations) -> None:
        super().__init__()
        self._handover, self._journal = Handover(seen), seen.journal
        self._reaches = WeakIdKeyDictionary()
        self._rehearsed: Modules = {}
        # Tensors that are not copied, with their marks and what to learn if those change.
        self._uncopied: list[tuple[Tensor, object, Callable[[], object] | None]] = []
        self.was_late = False  # the last evaluation wrote something before it was copied
        self.wants_rehearsal = False  # a new module has stayed, and need not be copied whole
        call_events.subscribe(self)

    def note_rehearsal(self) -> None:
        self._rehearsed = {}
        for module in self._journal.objects.modules():
            add_weakly(module, self._rehearsed)

    def run(self, evaluate: Callable[[], Any]) -> Any:
        self.ignored, self.was_late, self.wants_rehearsal = dict(self._rehearsed), False, False
        self._journal.is_beside_compiled_code = True
        try:
            with self:
                return self._handover.run(evaluate)
        finally:
            self._journal.is_beside_compiled_code = False
            uncopied, self._uncopied, self.ignored = self._uncopied, [], {}
            for tensor, mark, learn in uncopied:
                if _mark(tensor) != mark:
                    self.was_late |= self._journal.note_late_write(tensor)
                    if learn:
                        learn()

    @never_compiled
    def use(self, thing: Any) -> None:
        if is_compiler_at_work():
            return
        # A module that is being built is the evaluation's own, and a graph is the compiler's.
        is_built = isinstance(thing, nn.Module) and "_modules" in vars(thing)
        if is_built and not isinstance(thing, torch.fx.GraphModule):
            with self._handover.paused():
                self._admit(thing, copies_parameters=False)
        self.ignored[id(thing)] = thing

    @never_compiled
    def run_compiled(self, frame: FrameType) -> None:
        if is_compiler_at_work():
            return
        reach = self._reaches.get(frame.f_code) or self._explore(frame)
        for path in reach.modules:
            module = follow(path, frame)
            if isinstance(module, nn.Module) and id(module) not in self._rehearsed:
                with self._handover.paused():
                    self._admit(module, reach.writes_parameters)
        for path in reach.written:
            if isinstance(tensor := follow(path, frame), Tensor) and tensor.grad_fn is None:
                with self._handover.paused():
                    self._journal.note_any_change(tensor)

    def _explore(self, frame: FrameType) -> _Reach:
        reach = self._reaches[frame.f_code] = _Reach()
        for path, thing in paths_from(frame):
            if isinstance(thing, Tensor):
                self._check_later(thing, partial(reach.written.append, path))
            else:
                reach.modules.append(path)
                for param in thing.parameters():
                    self._check_later(param, partial(setattr, reach, "writes_parameters", True))
        return reach

    def _admit(self, root: nn.Module, copies_parameters: bool) -> None:
        """Parameters are seldom written, and may be too large to copy just in case."""
        journal, met = self._journal, self._rehearsed if copies_parameters else self.ignored
        if not (modules := [module for module in root.modules() if id(module) not in met]):
            return
        journal.note_module(root)
        for tensor in (tensor for module in modules for tensor in _held_tensors(module)):
            self.wants_rehearsal |= not journal.has_new_module
            if tensor.requires_grad:
                journal.note_leaf(tensor)
            if isinstance(tensor, nn.Parameter) and not copies_parameters:
                self._check_later(tensor, None)
            elif tensor.grad_fn is None:
                journal.note_any_change(tensor)
        self.ignored.update((id(module), module) for module in modules)

    def _check_later(self, tensor: Tensor, learn: Callable[[], object] | None) -> None:
        if tensor.grad_fn is None:  # or else it is a result of this evaluation
            for part, _ in parts_with_memory(tensor):
                if not part.is_inference():
                    self._uncopied.append((part, _mark(part), learn))
