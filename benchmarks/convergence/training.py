"""One training run, in a plain loop without a closure."""

import math
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import torch
from torch import nn

from benchmarks.convergence.tasks.task import Task

WARM_UP = 0.05
Method = Callable[[list[nn.Parameter], Task], Any]  # makes the optimizer


def warm_up_then_decay(progress: float) -> float:
    return min(progress / WARM_UP, (1 - progress) / (1 - WARM_UP))


def train(task: Task, method: Method, seed: int) -> float:
    """Returns the held-out loss, which is infinite if the run diverged."""
    torch.manual_seed(seed)
    model, batches = task.make_model().train(), task.batches(seed)
    players = []
    for name, loss_of in (task.players or {"": task.loss}).items():
        params = [p for p in model.get_submodule(name).parameters() if p.requires_grad]
        with redirect_stdout(None):  # Prodigy announces its options
            optimizer = method(params, task)
        players.append((optimizer, optimizer.param_groups[0]["lr"], loss_of))
    schedule_free = [optimizer for optimizer, *_ in players if hasattr(optimizer, "eval")]

    for optimizer in schedule_free:
        optimizer.train()
    for step in range(task.steps):
        for optimizer, peak, loss_of in players:
            if task.has_schedule and not schedule_free:
                optimizer.param_groups[0]["lr"] = peak * warm_up_then_decay(
                    (step + 0.5) / task.steps
                )
            optimizer.zero_grad()
            loss = loss_of(model, *next(batches))
            if not math.isfinite(loss.item()):
                return math.inf
            loss.backward()
            optimizer.step()

    with torch.no_grad():
        for optimizer in schedule_free:
            optimizer.eval()
        has_batch_norm = any("running_mean" in name for name, _ in model.named_buffers())
        for _ in range(50 if schedule_free and has_batch_norm else 0):
            task.loss(model, *next(batches))  # the averaged weights need their own statistics
    return task.held_out_loss(model)
