"""For frameworks that own the loop: records a step's micro-batches, and replays them to probe."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from acss.optimizer import FusedOptimizer
from acss.probe import Rewind
from acss.randomness import RandomState


class BatchRecorder:
    def __init__(self, optimizer: FusedOptimizer) -> None:
        self.optimizer = optimizer
        self._start()

    def _start(self) -> None:
        self._has_begun = False
        self._rewind: Rewind | None = None
        self._batches: list[tuple[RandomState, Any]] = []
        self.loss: Tensor | None = None

    def record(self, batch: Any) -> None:
        """Call just before the forward pass on a micro-batch."""
        if not self._has_begun:
            self._rewind = self.optimizer._rewind_if_due(self.optimizer._current_roster())
            self._has_begun = True
        if self._rewind is not None:
            # A copy, since training steps pop keys from their batch and edit it in place.
            self._batches.append((self.optimizer._prober.random_state(), deepcopy(batch)))

    def add_loss(self, loss: Tensor) -> None:
        self.loss = loss if self.loss is None else self.loss + loss

    @torch._disable_dynamo
    def measure(
        self,
        run: Callable[[Any], Tensor | None],
        no_sync: Callable[[], AbstractContextManager[Any]],
        scaler: Any,
    ) -> None:
        """Call after the last backward pass. `run` repeats both passes on one micro-batch."""
        loss, batches, rewind = self.loss, self._batches, self._rewind
        self._start()

        def closure() -> Any:
            losses = []
            for index, (random, batch) in enumerate(batches, start=1):
                random.restore()
                with no_sync() if index < len(batches) else nullcontext():
                    losses.append(run(deepcopy(batch)))
            return sum(loss.detach() for loss in losses if loss is not None)

        if loss is not None:
            self.optimizer._measure(loss, closure, rewind, scaler, then_update=False)


def figures_to_log(optimizer: FusedOptimizer) -> dict[str, Tensor]:
    stats = optimizer.stats
    return {"acss/lr": stats.lr} | ({"acss/ratio": stats.ratio} if optimizer._probes else {})
