"""Finds the modules that a closure runs, without being given the model."""

import gc
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, compress, tee
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

_MAX_DEPTH = 8
_MAX_CONTAINER = 256  # longer containers hold data, not models
_FROZEN_AT_STARTUP = 10_000  # Python 3.12 freezes a few hundred objects of its own
_OPAQUE = (Tensor, torch.optim.Optimizer, type, ModuleType, str, int, float)


def live_modules() -> list[Any]:
    """Every module in the process. `gc.freeze()` hides objects, so it is lifted meanwhile."""
    if gc.get_freeze_count() < _FROZEN_AT_STARTUP:
        return _unfrozen_modules()
    gc.unfreeze()
    try:
        return _unfrozen_modules()
    finally:
        gc.freeze()


def _unfrozen_modules() -> list[Any]:
    classes, unvisited = set(), [nn.Module]
    while unvisited:
        if (cls := unvisited.pop()) not in classes:
            classes.add(cls)
            unvisited += type.__subclasses__(cls)
    # Lazy iterators, so that one C call does it all: no other thread may run while we hold
    # references to objects that it is still building.
    objects, again = tee(chain.from_iterable(map(gc.get_objects, (None,))))
    found = list(compress(objects, map(classes.__contains__, map(type, again))))
    return [module for module in found if "_modules" in vars(module)]


def with_descendants(roots: Iterable[nn.Module]) -> list[nn.Module]:
    return list({id(module): module for root in roots for module in root.modules()}.values())


def models_holding(params: Iterable[Tensor]) -> list[nn.Module]:
    """Every module of every model that holds one of the parameters."""
    ours = {id(param) for param in params if isinstance(param, nn.Parameter)}
    modules = _unfrozen_modules() if ours else []
    if not ours <= {id(p) for module in modules for p in list(module._parameters.values())}:
        modules = live_modules()
    parents, unvisited = defaultdict(list), []
    for module in modules:
        for _, child in list(module._modules.items()):
            parents[id(child)].append(module)
        if any(id(param) in ours for _, param in list(module._parameters.items())):
            unvisited.append(module)
    holders = {}
    while unvisited:
        if id(module := unvisited.pop()) not in holders:
            holders[id(module)] = module
            unvisited += parents[id(module)]
    return with_descendants(module for key, module in holders.items() if not parents[key])


def models_named_by(closure: object) -> list[nn.Module]:
    """The modules that the closure's variables lead to."""
    seen, roots, frontier = {id(closure): closure}, [], [closure]
    for _ in range(_MAX_DEPTH):
        roots += [item for item in frontier if issubclass(type(item), nn.Module)]
        fresh = {id(x): x for item in frontier for x in _referents(item) if id(x) not in seen}
        seen.update(fresh)
        frontier = list(fresh.values())
    return with_descendants(roots)  # type: ignore[arg-type]


def _referents(item: Any) -> Iterable[object]:
    kind = type(item)
    if issubclass(kind, (nn.Module, *_OPAQUE)):
        return ()
    if kind is FunctionType:
        named = [item.__globals__.get(name) for name in _names(item.__code__)]
        is_torch = str(item.__globals__.get("__name__")).startswith("torch.")
        cells = gc.get_referents(*(item.__closure__ or ()))
        return [*cells, *(item.__defaults__ or ()), *(() if is_torch else named)]
    if kind is MethodType:
        return item.__self__, item.__func__
    if kind is partial:
        return item.func, *item.args, *item.keywords.values()
    if issubclass(kind, list | tuple | dict):
        values = item.values() if issubclass(kind, dict) else item
        return list(values) if len(item) <= _MAX_CONTAINER else ()
    try:
        # Not getattr, which would run a proxy's own code.
        return list(object.__getattribute__(item, "__dict__").values())
    except AttributeError:
        return ()


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def compiled_frame_count() -> int:
    """How many functions torch.compile has traced in this process."""
    convert_frame = sys.modules.get("torch._dynamo.convert_frame")
    return len(convert_frame.input_codes.seen) if convert_frame else 0
