"""What the integrations add to a framework's logs."""

from torch import Tensor

from acss.optimizer import FusedOptimizer
from acss.step_sizes.base import FindsItsOwnRate


def figures_to_log(optimizer: FusedOptimizer) -> dict[str, Tensor]:
    stats, rule = optimizer.stats, optimizer.step_size
    return {"acss/lr": stats.lr} | ({"acss/ratio": stats.ratio} if rule and rule.probes else {})


def finds_its_own_rate(optimizer: object) -> bool:
    """If so, a group's `lr` is not the rate in effect."""
    return isinstance(getattr(optimizer, "step_size", None), FindsItsOwnRate)
