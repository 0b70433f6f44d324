"""The runs on one task, each of which is made only once."""

import hashlib
import inspect
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import Any

from acss.step_sizes import auto_lr, distance, survey
from benchmarks.convergence import methods
from benchmarks.convergence.tasks import TASKS
from benchmarks.convergence.tasks.task import Task
from benchmarks.convergence.training import train
from benchmarks.results import Results

POINTS_PER_DECADE = 3
_RULE_SOURCE = "".join(map(inspect.getsource, (auto_lr, distance, survey)))


def grid_lr(point: int) -> float:
    return float(f"{10 ** (point / POINTS_PER_DECADE):.3g}")


class Comparison:
    def __init__(self, name: str, data: Path, results: Results) -> None:
        self.name, self._data, self._results = name, data, results

    @cached_property
    def task(self) -> Task:
        return TASKS[self.name](self._data)

    def loss(self, method: methods.Optimizer, seeds: int | None = None, **options: Any) -> float:
        return fmean(self.losses(method, seeds, **options))

    def losses(self, method: methods.Optimizer, seeds: int | None, **options: Any) -> list[float]:
        """The held-out loss of each seed, of which the task has its own number by default."""
        settings = {"task": self.name, "method": method.__name__, **options}
        if method in methods.AUTOMATIC:  # after a change to the rule, only its own runs are redone
            settings["rule"] = hashlib.sha256(_RULE_SOURCE.encode()).hexdigest()[:8]
        run = partial(train, self.task, partial(method, **options))
        return [
            self._results.get(settings | {"seed": seed}, partial(run, seed))
            for seed in range(seeds or self.task.seeds)
        ]

    def tuned(self, method: methods.Optimizer) -> tuple[float, float]:
        """The best loss and its lr. The search walks downhill on one seed, and then on all."""
        best = (-6 if method is methods.adamw else -3) - 5 * self.task.is_pretrained
        for seeds in (1, None):
            while True:
                losses = {
                    point: self.loss(method, seeds, lr=grid_lr(point))
                    for point in (best - 1, best, best + 1)
                }
                # Where every run diverges, the lowest rate wins.
                if (better := min(losses, key=losses.__getitem__)) == best:
                    break
                best = better
        return losses[best], grid_lr(best)
