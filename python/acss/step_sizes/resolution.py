"""Makes a probe long enough for 16-bit arithmetic to resolve.

A short probe leaves 16-bit weights where they were, or changes the gradient by less than its
rounding noise. lr·r does not depend on the probe's length while the loss is near a quadratic, so
the probe is stretched until the gradient changes visibly, and the change is scaled back.
"""

import torch
from torch import Tensor

from acss.step import Step

# The ‖g − g′‖/‖g‖ to aim for: a few times the rounding noise of a backward pass.
_VISIBLE_CHANGE = {torch.bfloat16: 0.15, torch.float16: 0.06}
_LONGEST = 64.0  # as a learning rate: on a linear loss no length is visible
_FIRST_PROBES = 6


def resolved_probe(
    step: Step, lr: float | Tensor, dtype: torch.dtype, per_tensor: bool
) -> tuple[Tensor, Tensor]:
    """The sums as a probe by `lr` would give them exactly, and the next probe's length.

    Each probe corrects the next one's length on the device. Only the first has nothing to go by,
    and is repeated until it is resolved.
    """
    known = step.memory.get("probe_length")
    length = torch.as_tensor(
        lr if known is None else known, dtype=torch.float64, device=step.device
    )
    for _ in range(_FIRST_PROBES):
        stretch = (length / lr).nan_to_num_(1.0, 1.0).clamp_(min=1)
        step.probe(lr_scale=stretch)
        sums = step.sums(per_tensor)
        a, b = sums[-1, 0], sums[-1, 1]
        # An overflow at the probe's point shortens the probe; a useless g leaves it alone.
        shortfall = (a / b).sqrt_().mul_(_VISIBLE_CHANGE[dtype]).nan_to_num_(0.0)
        shortfall = torch.where((a > 0) & a.isfinite(), shortfall, 1)
        if known is not None:
            length = (stretch * lr * shortfall.clamp_(1 / 16, 16).sqrt_()).clamp_(max=_LONGEST)
            break
        used = stretch * lr
        length = (used * shortfall.clamp(1 / 16, 256)).clamp_(max=_LONGEST)
        if 0.7 < float(length.clamp(min=lr) / used) < 1.3 or not lr:
            break
    sums[:, 1] /= stretch.square()
    return sums, length
