"""Everything that a closure changes, with the copies that a probe goes back to."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn.parallel import DistributedDataParallel

from acss.distributed import local_part
from acss.parameters import Parameters
from acss.probe import objects
from acss.probe.memory import MemoryLog, Span, storage_of
from acss.probe.objects import ObjectLog
from acss_kernels.native import extension


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensor itself, or those in nested lists and tuples."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from tensors_in(each)


def parts_with_memory(tensor: Tensor) -> Iterator[tuple[Tensor, UntypedStorage]]:
    """The tensor, or those that a subclass such as DTensor wraps."""
    if (storage := storage_of(tensor)) is not None:
        yield tensor, storage
    elif hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            for inner in tensors_in(getattr(tensor, name)):
                yield from parts_with_memory(inner)


def own_tensors(module: nn.Module) -> Iterator[Tensor]:
    """A module's parameters, buffers and tensor attributes, but not its children's."""
    yield from module.parameters(recurse=False)
    yield from module.buffers(recurse=False)
    yield from (value for value in vars(module).values() if isinstance(value, Tensor))


def check_restorable(things: Iterable[object]) -> list[object]:
    """The `restore=` argument as a list."""
    if isinstance(things, Tensor | nn.Module | dict) or not isinstance(things, Iterable):
        raise TypeError(f"restore must be a list of objects, not a {type(things).__name__}")
    named = list(things)
    for thing in named:
        is_known = isinstance(thing, (*objects.CONTAINERS, np.ndarray, Tensor))
        has_attributes = hasattr(thing, "__dict__") and not isinstance(thing, Iterator)
        if not (is_known or has_attributes or objects.generator_slot(thing)):
            raise TypeError(
                f"restore cannot rewind an object of type {type(thing).__name__}. It takes "
                "modules, tensors, arrays, generators of random numbers, dicts, lists, and "
                "objects with attributes or a state_dict."
            )
    return named


class Journal:
    """Between `begin` and `close`, each thing is noted before it is first changed. `rewind` then
    goes back to how things were at `begin`, and `redo` to how they were at `rewind`."""

    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters
        self.memory, self.objects = MemoryLog(), ObjectLog()
        self.ddp: DistributedDataParallel | None = None  # the wrapper around our parameters
        self.has_wrapper = False  # DDP or FSDP2, around any module
        self.has_script = False
        self.scaler: torch.amp.GradScaler | None = None  # that the closure uses
        self._sharded: list[Any] = []
        self._learned_leaves: dict[int, Tensor] = {}
        self.close()

    def close(self) -> None:
        self.memory.close()
        self.objects.close()
        # Other tensors whose `.grad` a backward pass adds to.
        self.leaves: dict[int, Tensor] = {}
        self.has_new_module = self.initialised_something = False
        # The storages that were noted for a reason that lasts, by id. Beside compiled code, its own
        # results cannot be told from older memory, so what is noted there counts for one step only.
        self.lasting: set[int] = set()
        self.is_beside_compiled_code = False
        self._grads_aside: list[tuple[Tensor, Tensor | None]] | None = None
        self._module_storages: dict[int, UntypedStorage] | None = None
        self._param_spans: dict[int, list[tuple[Span, Tensor]]] | None = None

    def begin(self, rehearses: bool) -> None:
        self.leaves = {} if rehearses else dict(self._learned_leaves)
        self.memory.begin(self._holds_parameters)
        self.objects.begin(rehearses)

    def note_named(self, thing: Any) -> None:
        """For `restore=`. Nobody may see these being written, so all of each is copied."""
        if isinstance(thing, nn.Module):
            self.note_module(thing)
            self.note_untrained_tensors(thing.modules())
        elif isinstance(thing, Tensor):
            self.note_any_change(thing)
            self.note_leaf(thing)
        elif isinstance(thing, np.ndarray):
            self.objects.note(objects.array_slot(thing))
        elif slot := objects.generator_slot(thing):
            self.objects.note(slot)
        elif hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict"):
            self.objects.note(objects.state_dict_slot(thing))
        else:
            self.objects.note_container(
                thing if isinstance(thing, objects.CONTAINERS) else vars(thing)
            )

    def note_untrained_tensors(self, modules: Iterable[nn.Module]) -> None:
        for tensor in (tensor for module in modules for tensor in own_tensors(module)):
            if tensor.requires_grad:
                self.note_leaf(tensor)
            else:
                self.note_any_change(tensor)

    def note_module(self, root: nn.Module) -> None:
        fsdp = sys.modules.get("torch.distributed.fsdp")
        for module in root.modules():
            if self.objects.knows(module):
                continue
            self.objects.note_module(module)
            self.has_new_module = True
            self.has_script |= isinstance(module, torch.jit.ScriptModule)
            self.initialised_something |= isinstance(module, nn.modules.lazy.LazyModuleMixin)
            if isinstance(module, DistributedDataParallel):
                self.has_wrapper = True
                self.note_wrapper(module)
            elif fsdp and isinstance(module, fsdp.FSDPModule):
                self.has_wrapper = True
                self._sharded.append(module)

    def note_wrapper(self, module: nn.Module) -> None:
        ours = self.parameters.by_id
        if isinstance(module, DistributedDataParallel) and not ours.keys().isdisjoint(
            map(id, module.parameters())
        ):
            self.ddp = module

    def note_optimizer(self, params: list[Tensor], state: dict[Tensor, Any]) -> None:
        self.objects.note_container(state)
        for param in params:
            for tensor in tensors_in([param, *state.get(param, {}).values()]):
                self.note_write(tensor)

    def note_write(self, tensor: Tensor, changes_shape: bool = False) -> None:
        for part, storage in parts_with_memory(tensor):
            if self.memory.is_fresh(storage):
                continue
            if changes_shape:
                self.objects.note(objects.data_slot(part), not self.is_beside_compiled_code)
            self.memory.note(Span.of(part, storage))
            if not self.is_beside_compiled_code:
                self.lasting.add(id(storage))

    def note_late_write(self, tensor: Tensor) -> bool:
        """Call after a write that nothing announced. The tensor is noted as it is now, so that the
        probe leaves no trace, and later steps copy it in time. Returns whether it had no copy."""
        spans = [Span.of(*part) for part in parts_with_memory(tensor)]
        missed = [span for span in spans if not self.memory.has_copy(span)]
        for span in missed:
            self.memory.note(span)
        if missed:
            self.memory.learn(missed)
        return bool(missed)

    def note_rebinding(self, tensor: Tensor, lasts: bool = True) -> None:
        """Call before `tensor.data = ...`."""
        storage = storage_of(tensor)
        if storage is not None and not self.memory.is_fresh(storage):
            self.objects.note(objects.data_slot(tensor), lasts and not self.is_beside_compiled_code)

    def note_any_change(self, tensor: Tensor) -> None:
        """For a tensor that code nobody watches may write, or give other memory."""
        self.note_write(tensor)
        self.note_rebinding(tensor, lasts=False)

    def note_leaf(self, tensor: Tensor) -> None:
        key = id(tensor)
        if key in self.leaves or key in self.parameters.by_id or not tensor.is_leaf:
            return
        storage = storage_of(local_part(tensor))
        if storage is None or self.memory.is_fresh(storage):
            return
        self.leaves[key] = tensor
        if self._grads_aside is not None:
            self._grads_aside.append((tensor, tensor.grad))
            tensor.grad = None

    def belongs_to_a_module(self, tensor: Tensor) -> bool:
        if self._module_storages is None:
            owned = (t for module in self.objects.modules() for t in own_tensors(module))
            parts = (part for t in owned if not t.requires_grad for part in parts_with_memory(t))
            self._module_storages = {id(storage): storage for _, storage in parts}
        return any(id(storage) in self._module_storages for _, storage in parts_with_memory(tensor))

    def reshard(self) -> None:
        """FSDP2 may keep gathered weights, which would hide that the shards have moved."""
        for module in self._sharded:
            module.reshard()

    def rewind(self, moved: list[Tensor]) -> None:
        """The `moved` parameters stay at the probe's point, even if the closure writes them."""
        self.reshard()
        leaves = list(self.leaves.values())
        self._grads_aside = list(zip(leaves, extension.attributes(leaves, "grad"), strict=True))
        extension.set_gradients(leaves, None)

        def is_moved(thing: object) -> bool:
            return id(thing) in self.parameters.by_id and any(thing is param for param in moved)

        def overlaps_moved(span: Span) -> bool:
            found = self._spans_of_parameters().get(id(span.storage), ())
            return any(span.overlaps(own) and is_moved(param) for own, param in found)

        self.objects.rewind(is_moved)
        self.memory.rewind(overlaps_moved)

    def redo(self) -> None:
        self.reshard()
        self.memory.redo()
        self.objects.redo()
        aside, self._grads_aside = self._grads_aside or [], None
        for leaf, grad in aside:
            leaf.grad = grad

    def learn(self, runs_compiled: bool) -> bool:
        """Call after a rehearsal, so that later steps copy what it noted in advance, and together.

        Returns whether it saw anything written for the first time.
        """
        spans = [span for span in self.memory.noted if id(span.storage) in self.lasting]
        if runs_compiled:
            # Another step may write another slice, unseen. Parameters must not be covered, though.
            spans = [s if self._holds_parameters(s.storage) else Span(s.storage) for s in spans]
        else:
            spans = [span for span in spans if span.end is None]
        grads = [local_part(grad) for grad in self.parameters.grads() if grad is not None]
        of_gradients = {id(storage_of(grad)) for grad in grads}
        is_new = self.memory.learn(span for span in spans if id(span.storage) not in of_gradients)
        for module in self.objects.modules():
            for param in module.parameters(recurse=False):
                self.note_leaf(param)
        self._learned_leaves = dict(self.leaves)
        return self.objects.learn() | is_new

    def _spans_of_parameters(self) -> dict[int, list[tuple[Span, Tensor]]]:
        if self._param_spans is None:
            self._param_spans = {}
            for param in self.parameters.tensors:
                for part, storage in parts_with_memory(param):
                    entry = Span.of(part, storage), param
                    self._param_spans.setdefault(id(storage), []).append(entry)
        return self._param_spans

    def _holds_parameters(self, storage: UntypedStorage) -> bool:
        return id(storage) in self._spans_of_parameters()
