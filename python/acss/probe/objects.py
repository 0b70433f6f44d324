"""Copies of the Python objects that a closure changes: modules' attributes, and other state."""

import copy
import dataclasses
import random
import sys
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from functools import partial
from operator import call
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parallel import DistributedDataParallel

from acss_kernels.native import extension
from acss_kernels.torch_private import script_attributes

# Longer lists and dicts mostly hold data. Only a rehearsal looks whether they change.
_LONGEST_CONTAINER = 256
_LARGEST_ARRAY = 1 << 20  # bytes
_MOST_SLOTS = 256
# Most of what a module holds is its registries of hooks, so those too are left to rehearsals.
_HOOK_REGISTRIES = frozenset(name for name in vars(nn.Module()) if "hook" in name)
CONTAINERS = (dict, list, set, deque)
_ORDINARY_TYPES = {*CONTAINERS, OrderedDict, tuple, bool, int, float, str, type(None)}
Modules = dict[int, weakref.ref[nn.Module]]  # by id, since a module may define its own equality


class Slot(NamedTuple):
    """State that is read and set as a whole."""

    owner: object
    get: Callable[[], Any]
    set: Callable[[Any], Any]


def _assign_if_changed(array: np.ndarray, values: np.ndarray) -> None:
    if array.shape == values.shape and array.tobytes() != values.tobytes():
        array[...] = values


def generator_slot(thing: Any) -> Slot | None:
    if isinstance(thing, torch.Generator | np.random.RandomState):
        return Slot(thing, thing.get_state, thing.set_state)
    if isinstance(thing, np.random.Generator):
        bits = thing.bit_generator
        return Slot(thing, lambda: bits.state, partial(setattr, bits, "state"))
    if isinstance(thing, random.Random) and not isinstance(thing, random.SystemRandom):
        return Slot(thing, thing.getstate, thing.setstate)
    return None


def array_slot(array: np.ndarray) -> Slot:
    return Slot(array, array.copy, partial(_assign_if_changed, array))


def data_slot(tensor: Tensor) -> Slot:
    """For `tensor.data = ...`, and for ops that change a tensor's shape in place."""
    return Slot(tensor, lambda: tensor.data, partial(setattr, tensor, "data"))


def state_dict_slot(thing: Any) -> Slot:
    return Slot(thing, lambda: copy.deepcopy(thing.state_dict()), thing.load_state_dict)


def _script_slot(module: Any) -> Slot:
    names = script_attributes(module)

    def assign(values: list[Any]) -> None:
        for name, value in zip(names, values, strict=True):
            if getattr(module, name) is not value:
                setattr(module, name, value)

    return Slot(module, lambda: [getattr(module, name) for name in names], assign)


def _has_slot(value: object) -> bool:
    if type(value) is np.ndarray:
        return value.flags.writeable and value.nbytes <= _LARGEST_ARRAY
    return generator_slot(value) is not None


def _is_record(value: object) -> bool:
    is_dataclass = dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__")
    return is_dataclass or type(value) is SimpleNamespace


def _items(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [each for pair in container.items() for each in pair]
    return list(container)


def _refill(container: Any, items: list[Any]) -> None:
    if isinstance(container, dict):
        # Key by key, since another thread may be reading a module's attributes.
        contents = dict(zip(items[::2], items[1::2], strict=True))
        for key in container.keys() - contents.keys():
            del container[key]
        if list(container) != list(contents)[: len(container)]:
            container.clear()
        for key, value in contents.items():
            container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def add_weakly(module: nn.Module, modules: Modules) -> None:
    """The entry goes when the module does, before its id can be used again."""
    modules[id(module)] = weakref.ref(module, partial(modules.pop, id(module)))


def _alive(modules: Modules) -> list[nn.Module]:
    found = list(map(call, list(modules.values())))
    return extension.where_present(found, found)


class Attributes:
    """What some modules hold now, to tell later what has been put in since."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._contents = extension.Contents(_LONGEST_CONTAINER, _HOOK_REGISTRIES)
        self._contents.add(extension.attributes(modules, "__dict__"))

    def newcomers(self) -> Iterator[Any]:
        for container, held in self._contents.changes():
            known = set(map(id, held))
            yield from (item for item in _items(container) if id(item) not in known)


class ObjectLog:
    def __init__(self) -> None:
        self._plain: Modules = {}
        self._special: Modules = {}  # those with state that is in no container
        self._learned: dict[int, Slot] = {}
        self._changing: dict[int, Any] = {}  # containers that were seen to change
        self.close()

    def close(self) -> None:
        self._contents: Any = None
        self._before: dict[int, tuple[Slot, Any]] = {}
        self._after: list[tuple[Slot, Any]] | None = None  # None outside a replay
        self._changed: list[tuple[Any, list[Any]]] = []
        self._noted: dict[int, Slot] = {}

    def modules(self) -> list[nn.Module]:
        return _alive(self._plain) + _alive(self._special)

    def knows(self, module: nn.Module) -> bool:
        return id(module) in self._plain or id(module) in self._special

    def begin(self, rehearses: bool) -> None:
        if rehearses:
            self._contents, self._changing = extension.Contents(sys.maxsize, frozenset()), {}
            for module in self.modules():
                self.note_module(module)
        else:
            self._contents = extension.Contents(_LONGEST_CONTAINER, _HOOK_REGISTRIES)
            self._contents.add(list(self._changing.values()))
            self._contents.add(extension.attributes(_alive(self._plain), "__dict__"))
            for module in _alive(self._special):
                self.note_module(module)
        for slot in self._learned.values():
            self._save(slot)

    def note_module(self, module: nn.Module) -> None:
        attributes = vars(module)
        # DDP's attributes mirror its reducer, which cannot go back. A lazy module's are made once.
        is_left_alone = isinstance(module, DistributedDataParallel | LazyModuleMixin)
        is_scripted = isinstance(module, torch.jit.ScriptModule)
        others = [v for v in attributes.values() if type(v) not in _ORDINARY_TYPES]
        records = [vars(value) for value in others if _is_record(value)]
        slots = [generator_slot(v) or array_slot(v) for v in others if _has_slot(v)]
        is_special = is_left_alone or is_scripted or records or slots
        self._remember(module, self._special if is_special else self._plain)
        if not is_left_alone:
            self._contents.add([attributes, *records])
            for slot in [*slots, _script_slot(module)] if is_scripted else slots:
                self._save(slot)

    def _remember(self, module: nn.Module, modules: Modules) -> None:
        if (key := id(module)) not in modules:
            self._plain.pop(key, None)
            self._special.pop(key, None)
            add_weakly(module, modules)

    def note_container(self, container: Any) -> None:
        self._contents.add([container])

    def note(self, slot: Slot, lasts: bool = True) -> None:
        """Call before its state changes. Unless it `lasts`, `learn` passes it over."""
        if lasts:
            self._noted[id(slot.owner)] = slot
        self._save(slot)

    def _save(self, slot: Slot) -> None:
        if id(slot.owner) not in self._before:
            entry = self._before[id(slot.owner)] = slot, slot.get()
            if self._after is not None:
                self._after.append(entry)

    def learn(self) -> bool:
        """Makes later steps save the slots that this one noted. Returns whether any is new."""
        is_new = not self._noted.keys() <= self._learned.keys()
        self._learned = dict(list((self._learned | self._noted).items())[-_MOST_SLOTS:])
        return is_new

    def rewind(self, stays: Callable[[object], bool]) -> None:
        """Notes the values now, and goes back to the first, except for the owners that stay."""
        changes = self._contents.changes()
        self._changed = [(container, _items(container)) for container, _ in changes]
        for container, items in reversed(changes):
            _refill(container, items)
            if len(items) > _LONGEST_CONTAINER // 2:
                self._changing[id(container)] = container
        self._after = [(slot, slot.get()) for slot, _ in self._before.values()]
        # Two slots can cover the same state, and the one that was noted first has the last word.
        for slot, value in reversed(self._before.values()):
            if not stays(slot.owner):
                slot.set(value)

    def redo(self) -> None:
        for container, items in [*reversed(self._contents.changes()), *self._changed]:
            _refill(container, items)
        after, self._after, self._changed = self._after or [], None, []
        for slot, value in reversed(after):
            slot.set(value)
