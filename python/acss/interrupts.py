"""Keeps Ctrl-C from landing between a kernel and the note that it ran."""

import _signal  # type: ignore[import-not-found]  # `signal` adds 10 µs of enum conversions
import threading
from types import FrameType
from typing import Any


class DeferredInterrupt:
    """Holds SIGINT back until the block ends, except while `is_open`."""

    def __init__(self, is_needed: bool) -> None:
        self.is_open = False
        self._is_pending = False
        self._handler: Any = None
        self._is_needed = is_needed and threading.current_thread() is threading.main_thread()

    def __enter__(self) -> "DeferredInterrupt":
        if self._is_needed and callable(handler := _signal.getsignal(_signal.SIGINT)):
            self._handler = handler
            _signal.signal(_signal.SIGINT, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._handler is not None:
            if _signal.getsignal(_signal.SIGINT) == self._receive:
                _signal.signal(_signal.SIGINT, self._handler)
            self.open()

    def open(self) -> None:
        self.is_open = True
        if self._is_pending:
            self._is_pending = False
            self._handler(_signal.SIGINT, None)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self.is_open:
            self._handler(number, frame)
        else:
            self._is_pending = True
