"""Turns compilation off while any thread rehearses."""

import threading
import warnings
from contextlib import ExitStack

import torch


class _WithoutCompilation:
    """The compiler's stance and the warning filters belong to the whole process.

    If each thread put back what it had found, one that began during another's rehearsal would leave
    compilation off for good. So the first to begin changes them, and the last to end restores them.
    """

    def __init__(self) -> None:
        self._lock, self._rehearsals, self._settings = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._rehearsals:
                self._settings.enter_context(torch.compiler.set_stance("force_eager"))
                self._settings.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
            self._rehearsals += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._rehearsals -= 1
            if not self._rehearsals:
                self._settings.close()


without_compilation = _WithoutCompilation()
