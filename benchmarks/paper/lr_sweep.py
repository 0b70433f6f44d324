"""Plots held-out loss against the learning rate, at equal gradient evaluations."""

import argparse
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

import acss
from benchmarks import figures
from benchmarks.convergence.tasks import TASKS
from benchmarks.convergence.tasks.task import Task
from benchmarks.convergence.training import warm_up_then_decay
from benchmarks.results import Results, markdown_table

LRS = np.logspace(-4, 0, 9)
STEP_SIZES = {
    "plain": None,
    "Curvature": acss.Curvature(),
    "Normalized": acss.Normalized(),
    "AutoLR": acss.AutoLR(),
}


def train(task: Task, make: Callable[..., Any], lr: float, seed: int) -> dict[str, float]:
    """The task's steps are a budget of gradient evaluations."""
    torch.manual_seed(seed)
    model, batches = task.make_model(), task.batches(seed)
    optimizer, evaluations, steps = make(model.parameters(), lr), 0, 0

    def closure(batch: list[torch.Tensor]) -> torch.Tensor:
        nonlocal evaluations
        evaluations += 1
        optimizer.zero_grad()
        (loss := task.loss(model, *batch)).backward()
        return loss

    while evaluations < task.steps:
        optimizer.param_groups[0]["lr"] = lr * warm_up_then_decay((evaluations + 0.5) / task.steps)
        if not optimizer.step(partial(closure, next(batches))).isfinite():
            return {"loss": math.inf}
        steps += 1
    return {
        "loss": task.held_out_loss(model),
        "capped_share": optimizer.stats.capped.item() / steps,
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds mnist/, tinyshakespeare/")
    parser.add_argument("--task", choices=TASKS, default="mlp_classifier")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("results/paper"))
    args = parser.parse_args(arguments)
    try:
        task, results = TASKS[args.task](args.data), Results(args.out / "sweep")
    except FileNotFoundError as error:
        parser.error(str(error))
    torch.set_num_threads(1)

    def means(name: str, label: str, figure: str) -> np.ndarray:
        method = partial(getattr(acss, name), step_size=STEP_SIZES[label])
        runs = [
            results.get(
                {"task": args.task, "optimizer": name, "rule": label, "lr": lr, "seed": seed},
                partial(train, task, method, lr, seed),
            )
            for lr, seed in product(LRS.tolist(), range(args.seeds))
        ]
        return np.reshape([run.get(figure, np.nan) for run in runs], (len(LRS), -1)).mean(1)

    figure, axes = figures.panels(1, 3, 11, 3.4)
    rows = []
    for name, panel in zip(("SGD", "AdamW"), axes, strict=False):
        losses = {label: means(name, label, "loss") for label in tqdm(STEP_SIZES, disable=None)}
        for label, loss in losses.items():
            panel.loglog(LRS, loss, marker=".", label=label)
        lowest = min(loss.min() for loss in losses.values())
        panel.set(
            title=name, xlabel="lr", ylabel="held-out loss", ylim=(0.85 * lowest, 20 * lowest)
        )
        axes[2].semilogx(LRS, 100 * means(name, "Curvature", "capped_share"), ".-", label=name)
        rows.append([name, *(f"{x.min():.3f} ({LRS[x.argmin()]:.1g})" for x in losses.values())])
    axes[2].set(title="Curvature: steps at the cap", xlabel="lr", ylabel="%", ylim=(-3, 103))
    axes[1].legend(loc="upper center")
    axes[2].legend()
    figures.save(figure, args.out / "lr-sweep.png")
    print(markdown_table(["Best loss (lr)", *STEP_SIZES], rows))


if __name__ == "__main__":
    main()
