"""What the integrations add to a framework's logs."""

from torch import Tensor

from acss.optimizer import FusedOptimizer


def figures_to_log(optimizer: FusedOptimizer) -> dict[str, Tensor]:
    stats, rule = optimizer.stats, optimizer.step_size
    names = ("lr", *(rule.logged if rule else ()))
    return {f"acss/{name}": getattr(stats, name).double() for name in names}


def finds_its_own_rate(optimizer: object) -> bool:
    """If so, a group's `lr` is not the rate in effect."""
    return getattr(getattr(optimizer, "step_size", None), "finds_its_own_rate", False)
