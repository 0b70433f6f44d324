"""One training run, stopped by its count of gradient evaluations."""

import math
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import torch
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree

import acss
from benchmarks.convergence.tasks import Task

WARM_UP = 0.05
Method = Callable[[list[torch.nn.Parameter], float], torch.optim.Optimizer]
METHODS: dict[str, Method] = {
    "adamw": lambda params, lr: torch.optim.AdamW(params, lr, fused=True),
    "sgd": lambda params, lr: torch.optim.SGD(params, lr, momentum=0.9, fused=True),
    "adamw+auto": lambda params, lr: acss.AdamW(params, lr, step_size=acss.AutoLR()),
    "sgd+auto": lambda params, lr: acss.SGD(params, lr, momentum=0.9, step_size=acss.AutoLR()),
    "prodigy": lambda params, lr: Prodigy(
        params, lr, weight_decay=0.01, safeguard_warmup=True, use_bias_correction=True
    ),
    "schedule-free": lambda params, lr: AdamWScheduleFree(params, lr, weight_decay=0.01),
}


def warm_up_then_decay(progress: float) -> float:
    return min(progress / WARM_UP, (1 - progress) / (1 - WARM_UP))


def train(
    task: Task,
    method: Method,
    lr: float,
    seed: int,
    schedule: Callable[[float], float] = warm_up_then_decay,
) -> dict[str, Any]:
    """The held-out loss (infinite if it diverged), and samples of an acss optimizer's rate."""
    torch.manual_seed(seed)
    model = task.make_model().train()
    with redirect_stdout(None):  # Prodigy announces its options
        optimizer = method(list(model.parameters()), lr)
    group = optimizer.param_groups[0]
    if is_schedule_free := isinstance(optimizer, AdamWScheduleFree):
        optimizer.train()
        group["warmup_steps"] = round(WARM_UP * task.evaluations)
    batches, training_rows = torch.Generator().manual_seed(seed), len(task.inputs) - task.held_out
    evaluations, steps, rates = 0, 0, []

    def closure() -> torch.Tensor:
        nonlocal evaluations
        evaluations += 1
        optimizer.zero_grad()
        loss = task.loss(model(task.inputs[rows]), task.targets[rows])
        loss.backward()
        return loss

    while evaluations < task.evaluations:
        rows = torch.randint(training_rows, (task.batch,), generator=batches)
        shape = schedule((evaluations + 0.5) / task.evaluations)
        if not is_schedule_free:
            group["lr"] = lr * shape
        if not math.isfinite(optimizer.step(closure).item()):
            return {"loss": math.inf}
        steps += 1
        if isinstance(optimizer, acss.FusedOptimizer) and steps % (task.evaluations // 12) == 0:
            rates.append(optimizer.stats.lr.item() / shape)

    with torch.no_grad():
        if is_schedule_free:  # its averaged weights need their own BatchNorm statistics
            optimizer.eval()
            for _ in range(50 * any(True for _ in model.buffers())):
                model(task.inputs[torch.randint(training_rows, (task.batch,), generator=batches)])
        model.eval()
        loss = task.loss(model(task.inputs[training_rows:]), task.targets[training_rows:]).item()
    result = {"loss": loss if math.isfinite(loss) else math.inf}
    if isinstance(optimizer, acss.FusedOptimizer):
        return result | {"rates": rates, "capped_share": optimizer.stats.capped.item() / steps}
    return result
