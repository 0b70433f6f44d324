"""When `Curvature(probe_every="auto")` probes: rarely, while a probe would only confirm the cap.

Every decision rests on figures that all ranks share, read a fixed number of steps after they were
made. So the ranks agree, and a run resumes bit for bit.
"""

import math
from typing import Any

from torch import Tensor

from acss.step import Memory, Step

_SAFE_MARGIN = 2.0  # a ratio below this many times the cap is near it, and is probed on every step
# Further above, the gap doubles up to 16 steps for each multiple of the cap.
_GAP_PER_MARGIN, _LONGEST_GAP = 16, 128
_MOST_LR_RISE = 2.0  # since the last probe
# ‖g‖ is unusual if it is both 4 deviations and a factor of 2 from its mean over 32 steps, in logs.
_NORM_STEPS, _UNUSUAL_DEVIATIONS, _UNUSUAL_FACTOR = 32, 4.0, 2.0


def note_probe(memory: Memory, step: Step, r_max: float, curvature: Tensor) -> None:
    """Call after an update that probed and was taken. It waits for the device."""
    lrs = [abs(float(lr)) for lr in step.lrs]
    # With a ratio for each tensor, the lowest counts. One whose gradient is zero has none.
    steepest = max(value for value in curvature.tolist() if not math.isnan(value))
    relative_change = steepest * max(lrs)  # ‖g − g′‖/‖g‖
    margin = 1 / (relative_change * r_max) if relative_change else math.inf
    if margin > _SAFE_MARGIN and r_max < math.inf:
        gap = int(min(2 * memory.get("gap", 1), _GAP_PER_MARGIN * margin, _LONGEST_GAP))
    else:
        gap = 1
    rise = max(min(_MOST_LR_RISE, margin / _SAFE_MARGIN), 1.0)
    memory.update(gap=gap, highest_lrs=[rise * lr for lr in lrs], is_alarmed=False)
    memory["highest_change"] = rise * relative_change


def note_step(memory: Memory, step: Step) -> None:
    """Call after every update. On a GPU, the figures that it looks at are a few steps old."""
    pending = [*memory.get("pending", ()), step.figures_for_later()]
    while len(pending) > step.lag:
        figures = pending.pop(0)
        norm, change = figures if isinstance(figures, list) else figures.tolist()
        # The held curvature follows an lr that only the device knows.
        has_risen = bool(step.lag) and change > 1.001 * norm * memory.get(
            "highest_change", math.inf
        )
        if 0 < norm < math.inf and (_is_unusual(memory, math.log(norm)) or has_risen):
            memory["is_alarmed"] = True
    memory["pending"] = pending


def _is_unusual(memory: Memory, log_norm: float) -> bool:
    count, mean, variance = memory.get("log_norms", (0, log_norm, 0.0))
    deviation, share = log_norm - mean, 1 / min(count + 1, _NORM_STEPS)
    moved = mean + share * deviation, (1 - share) * (variance + share * deviation**2)
    memory["log_norms"] = [count + 1, *moved]
    return abs(deviation) > max(_UNUSUAL_DEVIATIONS * variance**0.5, math.log(_UNUSUAL_FACTOR))


def is_brought_forward(memory: Memory, groups: list[dict[str, Any]]) -> bool:
    highest = memory.get("highest_lrs", ())
    if memory.get("is_alarmed") or len(highest) != len(groups):
        return True
    for group, limit in zip(groups, highest, strict=True):
        lr = group["lr"]
        if (not isinstance(lr, Tensor) or lr.is_cpu) and abs(float(lr)) > limit:
            return True
    return False
