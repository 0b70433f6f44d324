"""What the integrations add to a framework's logs."""

from torch import Tensor

from acss.optimizer import FusedOptimizer
from acss.step_sizes.auto_lr import AutoLR


def figures_to_log(optimizer: FusedOptimizer) -> dict[str, Tensor]:
    stats, rule = optimizer.stats, optimizer.step_size
    figures = {"acss/lr": stats.lr}
    if isinstance(rule, AutoLR):
        figures["acss/ceiling"] = stats.ceiling
    elif rule and rule.probes:
        figures["acss/ratio"] = stats.ratio
    return figures


def finds_its_own_rate(optimizer: object) -> bool:
    """If so, a group's `lr` is not the rate in effect."""
    return getattr(getattr(optimizer, "step_size", None), "finds_its_own_rate", False)
