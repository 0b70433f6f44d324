"""Keeps the right watch on while an evaluation goes into compiled functions and out of them.

Eager code has a `CallWatch`. The compiler's guards would notice that one, so inside a compiled
function a `WriteWatch` takes over, for the parts that were left uncompiled. The graphs themselves
run with neither: see compiled_watch.py.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from acss.probe import call_events
from acss.probe.call_watch import CallWatch
from acss.probe.op_watch import Observations, WriteWatch
from acss_kernels.torch_private import (
    active_modes,
    call_before_data_assignments,
    never_compiled,
    set_active_modes,
    who_disabled,
)

_registering = threading.Lock()  # torch refuses a second kernel for the same op


class _Place(NamedTuple):
    """Of a watch among the active modes."""

    at: int
    watch: CallWatch | WriteWatch


@cache
def _report_data_assignments() -> object:
    """A `CallWatch` sees `tensor.data = ...` by itself, but a `WriteWatch` has to be told."""

    def report(tensor: Tensor) -> None:
        for mode in active_modes():
            if type(mode) is WriteWatch:
                mode.note_data_assignment(tensor)

    return call_before_data_assignments(report)


class Handover:
    """It acts on whichever thread has one of its watches on, since autograd carries them along."""

    def __init__(self, seen: Observations) -> None:
        self._calls, self._writes = CallWatch(seen, has_handover=True), WriteWatch(seen)
        self._before: dict[FrameType, _Place] = {}  # what each running function will go back to
        with _registering:
            _report_data_assignments()

    def run(self, evaluate: Callable[[], Any]) -> Any:
        try:
            call_events.border_listeners.append(self)
            set_active_modes([*active_modes(), self._calls])
            return evaluate()
        finally:
            self._replace(None)  # after Ctrl-C, it may be either watch or none
            call_events.border_listeners.remove(self)
            self._before.clear()

    @contextmanager
    def paused(self) -> Iterator[None]:
        place = self._replace(None)
        try:
            yield
        finally:
            self._put_back(place)

    @never_compiled
    def enter_compiled(self, frame: FrameType) -> None:
        if place := self._replace(self._writes):
            self._before[frame] = place

    @never_compiled
    def enter_disabled(self, frame: FrameType) -> None:
        who = who_disabled(frame)
        if who != "torch" and (place := self._replace(self._calls if who == "user" else None)):
            self._before[frame] = place

    @never_compiled
    def leave(self, frame: FrameType) -> None:
        self._put_back(self._before.pop(frame, None))

    def _replace(self, watch: CallWatch | WriteWatch | None) -> _Place | None:
        """Returns what was on. If that is nothing, or `watch` already, nothing changes."""
        modes = active_modes()
        for at, mode in enumerate(modes):
            if (mode is self._calls or mode is self._writes) and mode is not watch:
                del modes[at]
                set_active_modes(modes if watch is None else [*modes, watch])
                return _Place(at, mode)
        return None

    def _put_back(self, place: _Place | None) -> None:
        if place is not None:
            modes = [m for m in active_modes() if m is not self._calls and m is not self._writes]
            modes.insert(*place)
            set_active_modes(modes)
