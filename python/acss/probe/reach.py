"""Finds the modules and tensors that a compiled frame can reach.

The compiler inlines calls, so its code spells out the way from a variable to each thing that it
reads or writes. Following every name and key in that code therefore finds them all, and a few more.
Its guards then ensure that each later run has things of the same types at the ends of those ways.
"""

import inspect
from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from types import FrameType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from torch import Tensor, nn

Path = tuple[Callable[[Any], Any], ...]  # its first hop takes the frame
# One object can be reached in several ways, of which only one may lead to it next time.
_MOST_VISITS = 4
_MODULE_REGISTRIES = frozenset(vars(nn.Module()))


def follow(path: Path, frame: FrameType) -> Any:
    """None if the path no longer leads anywhere, which means that the code does not use it."""
    thing: Any = frame
    try:
        for hop in path:
            thing = hop(thing)
    except (LookupError, AttributeError, TypeError, ValueError):
        return None
    return thing


def _variable(name: str, frame: FrameType) -> Any:
    return frame.f_locals[name]


def _global(name: str, frame: FrameType) -> Any:
    return frame.f_globals[name]


def _attribute(name: str, owner: object) -> Any:
    """Runs none of the user's code, such as a property."""
    found = inspect.getattr_static(owner, name)
    is_slot = isinstance(found, MemberDescriptorType | GetSetDescriptorType)
    return found.__get__(owner) if is_slot else found


def _item(key: object, container: Any) -> Any:
    return dict.get(container, key)  # which adds nothing to a defaultdict


def _hops(thing: Any, keys: set[Any]) -> Iterator[Callable[[Any], Any]]:
    kind = type(thing)
    if issubclass(kind, dict):  # a key that is an object is spelled as its position
        for key in list(dict.keys(thing)):
            if not isinstance(key, str | int) or key in keys:
                yield partial(_item, key)
    elif issubclass(kind, list | tuple | deque):
        yield from (itemgetter(key) for key in keys if type(key) is int and key < len(thing))
        for at, name in enumerate(getattr(kind, "_fields", ())):  # of a named tuple
            if name in keys:
                yield itemgetter(at)
    classes = (*kind.__mro__, *(thing.__mro__ if issubclass(kind, type) else ()))
    own = follow((partial(_attribute, "__dict__"), dict), thing) or ()
    names = keys & set(own).union(*map(vars, classes))
    if issubclass(kind, nn.Module):
        names -= {*_MODULE_REGISTRIES, "__dict__"}
    yield from (partial(_attribute, name) for name in names)


def paths_from(frame: FrameType) -> Iterator[tuple[Path, nn.Module | Tensor]]:
    """Leaves out modules' own children, parameters and buffers, which come with them."""
    code = frame.f_code
    keys = {*code.co_names, *(each for each in code.co_consts if type(each) in (str, int))}
    roots = [partial(_variable, name) for name in frame.f_locals]
    roots += [partial(_global, name) for name in code.co_names if name in frame.f_globals]
    pending = deque[tuple[Path, Any, bool]](((root,), root(frame), False) for root in roots)
    visits = Counter[int]()
    while pending:
        path, thing, is_child = pending.popleft()
        kind = type(thing)
        if issubclass(kind, nn.Module | Tensor) and not is_child:
            yield path, thing
        visits[id(thing)] += 1
        if issubclass(kind, Tensor | str | int | float) or visits[id(thing)] > _MOST_VISITS:
            continue
        for hop in _hops(thing, keys):
            if (found := follow((hop,), thing)) is not None:
                pending.append(((*path, hop), found, False))
        if issubclass(kind, nn.Module) and "_modules" in vars(thing):
            for name, child in nn.Module.named_children(thing):
                hop = partial(nn.Module.get_submodule, target=name)
                pending.append(((*path, hop), child, True))
