"""Whether two evaluations at the same weights agree, as far as rounding lets them."""

import math
from collections.abc import Callable

import torch

# Relative differences that nondeterministic kernels stay below. They are a few times the square
# root of the rounding step, since that is what flipping a ReLU on a rounding error comes to.
_TOLERANCE = {torch.float64: 1e-6, torch.float32: 3e-3, torch.float16: 0.06, torch.bfloat16: 0.15}


class RepeatCheck:
    def __init__(self) -> None:
        self._largest_norm = 0.0

    def difference(
        self,
        sums: tuple[float, float],
        dtype: torch.dtype,
        weight_norm: Callable[[], float],
        largest_term: Callable[[], float],
    ) -> float:
        """‖g − g″‖/‖g‖ from the sums Σg² and Σ(g − g″)², or 0 if it may be noise."""
        norm, change = map(math.sqrt, sums)
        self._largest_norm = max(self._largest_norm, norm)
        if change <= _TOLERANCE[dtype] * norm:
            return 0.0
        # Near a minimum g is what is left when far larger terms cancel, and may be all noise.
        noise, fine = (
            torch.finfo(dtype).eps,
            torch.finfo(torch.promote_types(dtype, torch.float32)).eps,
        )
        if change <= 4 * noise * self._largest_norm or change <= 4 * fine * weight_norm():
            return 0.0
        if change <= 4 * noise * largest_term():
            return 0.0
        return change / norm if norm else math.inf
