"""Interleaved timing: every contender meets the same noise."""

import time
from collections.abc import Callable, Mapping
from statistics import median
from typing import Any

import torch

Timed = Callable[[], Any]
_SHORTEST_SAMPLE = 0.01  # seconds


def interleaved(
    contenders: Mapping[str, Timed], device: torch.device, seconds: float
) -> dict[str, float]:
    """The median seconds per call, from at least five rounds."""

    def sample(function: Timed, calls: int) -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            function()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / calls

    calls = {}
    for name, function in contenders.items():
        sample(function, 2)
        calls[name] = max(1, round(_SHORTEST_SAMPLE / sample(function, 1)))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    end, rounds = time.perf_counter() + seconds, 0
    while rounds < 5 or time.perf_counter() < end:
        rounds += 1
        for name, function in contenders.items():
            samples[name].append(sample(function, calls[name]))
    return {name: median(times) for name, times in samples.items()}


class Bandwidth:
    """A sweep far larger than any cache: `add_` on a CPU, a copy on a GPU."""

    def __init__(self, device: torch.device, elements: int = 1 << 27) -> None:
        self._x, self._y = torch.ones(2, elements, device=device)
        self.bytes = (3 if device.type == "cpu" else 2) * self._x.nbytes

    def __call__(self) -> None:
        self._x.add_(self._y) if self._x.is_cpu else self._x.copy_(self._y)
