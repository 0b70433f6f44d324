"""Makes a probe long enough for 16-bit arithmetic, or TF32, to resolve.

A short probe leaves 16-bit weights where they were, or changes the gradient by less than its
rounding noise. lr·r does not depend on the probe's length while the loss is near a quadratic, so
the probe is stretched until the gradient changes visibly, and the change is scaled back.
"""

import math

import torch
from torch import Tensor

from acss.step import Step
from acss_kernels.native import extension

# The ‖g − g′‖/‖g‖ to aim for: a few times the rounding noise of a backward pass.
VISIBLE_CHANGE = {torch.bfloat16: 0.15, torch.float16: 0.06}
_FIRST_PROBES = 6


def resolved_probe(step: Step, visible_change: float) -> Tensor:
    """Probes, and returns the length as a learning rate, for the update to correct on the device.

    Only the first probe has nothing to go by. It is repeated until it is resolved.
    """
    if (known := step.memory.get("probe_length")) is not None:
        length = known if isinstance(known, Tensor) else _on_device(step, known)
        step.probe(probe_length=length)
        return length
    lr = used = max(abs(float(lr)) for lr in step.lrs)
    for _ in range(_FIRST_PROBES):
        step.probe(probe_length=(length := _on_device(step, used)))
        a, b, _ = step.sums()[0].tolist()
        if not (0 < a < math.inf and lr):
            break
        # An overflow at the probe's point shortens the probe.
        shortfall = 0 if math.isnan(b) else visible_change * math.sqrt(a / b) if b else math.inf
        wanted = max(min(used * min(max(shortfall, 1 / 16), 256), extension.LONGEST_PROBE), lr)
        if 0.7 < wanted / used < 1.3:
            break
        used = wanted
    return length


def _on_device(step: Step, value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float64, device=step.device)
