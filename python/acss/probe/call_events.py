"""Reports this thread's calls of modules' methods and of compiled code, through `sys.monitoring`.

Unlike a forward hook, it sees every method, and does not make `torch.compile` compile again. Python
stops reporting any other function after its first call, so those run at full speed.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch import nn

from acss_kernels.native import extension
from acss_kernels.torch_private import compiled_codes, compiled_function_code, never_compiled

_WATCHED_TYPES = (nn.Module, torch.optim.Optimizer, torch.amp.GradScaler)
_TOOL_IDS = (4, 3, 5)  # the lower ones are meant for debuggers, coverage and profilers
_EVENTS = sys.monitoring.events


class _Thread(threading.local):
    listeners: tuple["Listener", ...] = ()


_thread, _lock, _subscribers = _Thread(), threading.RLock(), set[int]()


@cache
def _tool_id() -> int:
    monitoring, entry = sys.monitoring, compiled_function_code()
    tool = next((each for each in _TOOL_IDS if monitoring.get_tool(each) is None), None)
    if tool is None:
        raise RuntimeError(f"A probe needs one of sys.monitoring's tool ids {_TOOL_IDS} to be free")
    monitoring.use_tool_id(tool, "acss")
    calls = extension.CallFilter(
        _WATCHED_TYPES, entry, compiled_codes(), _thread, monitoring.DISABLE
    )
    monitoring.register_callback(tool, _EVENTS.PY_START, calls.on_start)
    monitoring.register_callback(tool, _EVENTS.PY_RETURN, calls.on_end)
    monitoring.register_callback(tool, _EVENTS.PY_UNWIND, calls.on_end)
    monitoring.set_local_events(tool, entry, _EVENTS.PY_RETURN)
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

    def use(self, thing: Any) -> None:
        """A method of a module, an optimizer or a `GradScaler` is about to run."""

    @never_compiled
    def enter_compiled(self, frame: FrameType) -> None:
        """A function that `torch.compile` returned is called, and has not yet chosen its code."""

    @never_compiled
    def run_compiled(self, frame: FrameType) -> None:
        """Code that the compiler wrote is about to run."""

    @never_compiled
    def leave_compiled(self, frame: FrameType) -> None:
        """The function of `enter_compiled` returns or raises."""
