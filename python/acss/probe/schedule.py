"""When a probe is rehearsed: watched op by op, and checked for repeating."""

import weakref
from collections.abc import Hashable
from operator import call

from torch import nn

from acss.distributed import has_peers

_FIRST_GAP, _GROWTH, _LONGEST_GAP = 8, 4, 512  # in probes
_MOST_SITUATIONS = 32


class TrainingFlags:
    """Which of some modules are in training mode. One that is freed keeps its first answer."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules = list(map(weakref.ref, modules))
        self._first = [module.training for module in modules]

    def read(self) -> tuple[bool, ...]:
        names = ["training"] * len(self._first)
        return tuple(map(getattr, map(call, self._modules), names, self._first))


class RehearsalSchedule:
    """A rehearsal is an extra evaluation, which every rank must make together. So with other
    ranks, what only one of them may have seen does not bring it forward."""

    def __init__(self) -> None:
        self.count = 0
        self._probes_left, self._gap = 0, _FIRST_GAP
        self._situations: set[Hashable] = set()

    @property
    def is_due(self) -> bool:
        return self._probes_left <= 0

    def note_situation(self, situation: Hashable) -> None:
        """One that is new makes a rehearsal due."""
        if situation not in self._situations and len(self._situations) < _MOST_SITUATIONS:
            self._situations.add(situation)
            self._probes_left = 0

    def bring_forward(self) -> None:
        if not has_peers():
            self._probes_left = 0

    def note_probe(self) -> None:
        self._probes_left -= 1

    def note_rehearsal(self, is_unsettled: bool) -> None:
        """While each one finds something new that ordinary probes cannot see, the next follows."""
        self.count += 1
        if is_unsettled and (self.count == 1 or not has_peers()):
            self._probes_left, self._gap = 0, _FIRST_GAP
        else:
            self._probes_left, self._gap = self._gap - 1, min(self._gap * _GROWTH, _LONGEST_GAP)
