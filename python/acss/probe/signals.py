"""Keeps signal handlers from running while the weights are at a probe's point."""

import _signal  # type: ignore[import-not-found]  # `signal` would add 30 µs of enum conversions
import signal
import threading
from itertools import compress
from types import FrameType
from typing import Any

_NUMBERS = [int(number) for number in signal.valid_signals()]


class DeferredSignals:
    """Holds every Python handler back until the block ends, so that one that saves a checkpoint
    finds whole weights. Ctrl-C still interrupts the closure, since its handler only raises."""

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._pending: list[tuple[int, FrameType | None]] = []
        self._is_interruptible = False

    def __enter__(self) -> "DeferredSignals":
        self._handlers = {}
        if threading.current_thread() is threading.main_thread():
            handlers = list(map(_signal.getsignal, _NUMBERS))
            pairs = zip(_NUMBERS, handlers, strict=True)
            self._handlers = dict(compress(pairs, map(callable, handlers)))
            for number in self._handlers:
                _signal.signal(number, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) == self._receive:
                _signal.signal(number, handler)
        self._deliver()

    def allow_ctrl_c(self, is_allowed: bool) -> None:
        self._is_interruptible = is_allowed
        if is_allowed and self._pending:
            held, self._pending = self._pending, []
            for number, frame in sorted(held, key=lambda each: each[0] == signal.SIGINT):
                self._receive(number, frame)

    def _deliver(self) -> None:
        if self._pending:
            number, frame = self._pending.pop(0)
            try:
                self._handlers[number](number, frame)
            finally:
                self._deliver()

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self._is_interruptible and self._handlers[number] is signal.default_int_handler:
            raise KeyboardInterrupt
        if all(number != pending for pending, _ in self._pending):
            self._pending.append((number, frame))
