"""Reports calls of modules' methods, compiled code and backward passes, through `sys.monitoring`.

Unlike a forward hook, it sees every method, and does not make `torch.compile` compile again. Python
stops reporting any other function after its first call, so those run at full speed.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any, Protocol

import torch
from torch import nn

from acss_kernels.native import extension
from acss_kernels.torch_private import (
    BACKWARD_CODE,
    compiled_codes,
    compiled_function_code,
    disabled_function_code,
    never_compiled,
)

_WATCHED_TYPES = (nn.Module, torch.optim.Optimizer, torch.amp.GradScaler)
_TOOL_IDS = (4, 3, 5)  # the lower ones are meant for debuggers, coverage and profilers
_EVENTS = sys.monitoring.events


class _Thread(threading.local):
    listeners: tuple["Listener", ...] = ()


class BorderListener(Protocol):
    """Hears from every thread, since autograd runs a GPU's backward pass on one of its own."""

    def enter_compiled(self, frame: FrameType) -> None:
        """A function that `torch.compile` returned is called, and has not yet chosen its code."""

    def enter_disabled(self, frame: FrameType) -> None:
        """A function that `torch.compiler.disable` returned is called."""

    def leave(self, frame: FrameType) -> None:
        """Either of them returns or raises."""


_thread, _lock, _subscribers = _Thread(), threading.RLock(), set[int]()
border_listeners: list[BorderListener] = []


@cache
def _tool_id() -> int:
    monitoring, borders = sys.monitoring, (compiled_function_code(), disabled_function_code())
    tool = next((each for each in _TOOL_IDS if monitoring.get_tool(each) is None), None)
    if tool is None:
        raise RuntimeError(f"A probe needs one of sys.monitoring's tool ids {_TOOL_IDS} to be free")
    monitoring.use_tool_id(tool, "acss")
    calls = extension.CallFilter(
        _WATCHED_TYPES,
        *borders,
        BACKWARD_CODE,
        compiled_codes(),
        _thread,
        border_listeners,
        monitoring.DISABLE,
    )
    monitoring.register_callback(tool, _EVENTS.PY_START, calls.on_start)
    monitoring.register_callback(tool, _EVENTS.PY_RETURN, calls.on_end)
    monitoring.register_callback(tool, _EVENTS.PY_UNWIND, calls.on_end)
    for code in borders:
        monitoring.set_local_events(tool, code, _EVENTS.PY_RETURN)
    monitoring.set_local_events(tool, BACKWARD_CODE, _EVENTS.PY_START)
    return tool


def _unsubscribe(key: int) -> None:
    with _lock:
        _subscribers.discard(key)
        if not _subscribers:
            sys.monitoring.set_events(_tool_id(), _EVENTS.NO_EVENTS)


def subscribe(owner: object) -> Callable[[], object]:
    """Keeps the events on until `owner` is freed, or the result is called. Turning them on or off
    makes Python prepare every function again, which is too slow to do on each step."""
    with _lock:
        tool = _tool_id()
        _subscribers.add(id(owner))
        sys.monitoring.set_events(tool, _EVENTS.PY_START | _EVENTS.PY_UNWIND)
    return weakref.finalize(owner, _unsubscribe, id(owner))


class Listener:
    """Hears of this thread's calls inside `with`, while the events are on.

    Compiled code may be running when it does, so each method that is called is `never_compiled`.
    """

    def __init__(self) -> None:
        self.ignored: dict[int, Any] = {}  # by id, the objects for which `use` is not called

    def __enter__(self) -> None:
        _thread.listeners += (self,)

    def __exit__(self, *_: object) -> None:
        _thread.listeners = _thread.listeners[:-1]

    @never_compiled
    def use(self, thing: Any) -> None:
        """A method of a module, an optimizer or a `GradScaler` is about to run."""

    @never_compiled
    def run_compiled(self, frame: FrameType) -> None:
        """Code that the compiler wrote is about to run."""

    @never_compiled
    def start_backward(self, frame: FrameType) -> None:
        """Autograd is about to take over. Once the events have been on, this is always heard."""
