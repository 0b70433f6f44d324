"""Tells gradients that the optimizer has already seen from ones computed since."""

import weakref
from collections.abc import Iterable
from operator import call, is_
from typing import Any

from torch import Tensor

from acss.roster import Grads


class GradientLedger:
    """Holds weak references, so that `zero_grad` still frees the gradients."""

    def __init__(self) -> None:
        self._references: list[weakref.ref[Tensor]] = []
        self._versions: list[int] = []

    def record(self, grads: Grads, versions: list[int] | None = None) -> None:
        present = [grad for grad in grads if grad is not None]
        self._references = list(map(weakref.ref, present))
        self._versions = versions or [grad._version for grad in present]

    def add(self, params: Iterable[Tensor]) -> None:
        for param in params:
            if param.grad is not None:
                self._references.append(weakref.ref(param.grad))
                self._versions.append(param.grad._version)

    def holds(self, grads: Grads) -> bool:
        """Whether these are the recorded tensors, perhaps clipped or unscaled in place."""
        return self.new_among(grads, edits_count=False) is None

    def new_among(self, grads: Grads, edits_count: bool) -> Grads | None:
        """The list with its recorded entries blanked, or None if nothing in it is new."""
        present = [grad for grad in grads if grad is not None]
        if not present:
            return None
        recorded: list[Any] = list(map(call, self._references))
        if (
            len(present) == len(recorded)
            and all(map(is_, present, recorded))
            and (not edits_count or [grad._version for grad in present] == self._versions)
        ):
            return None
        versions = dict(zip(map(id, recorded), self._versions, strict=True))

        def is_new(grad: Tensor) -> bool:
            return id(grad) not in versions or (edits_count and versions[id(grad)] != grad._version)

        new = [grad if grad is not None and is_new(grad) else None for grad in grads]
        return new if any(grad is not None for grad in new) else None
