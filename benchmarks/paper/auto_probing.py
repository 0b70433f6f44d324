"""What `probe_every="auto"` saves on the paper's recipe, and what it misses at higher rates."""

import argparse
import copy
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

import acss
from benchmarks.convergence.tasks import TASKS
from benchmarks.convergence.tasks.task import Task
from benchmarks.convergence.training import warm_up_then_decay
from benchmarks.models import cross_entropy
from benchmarks.optimizers import OPTIMIZERS
from benchmarks.paper.loading import Data, load
from benchmarks.paper.lr_sweep import LRS
from benchmarks.paper.networks import network
from benchmarks.paper.recipe import paper_optimizer
from benchmarks.results import markdown_table
from benchmarks.speed import peers

AUTO, EVERY_STEP = acss.Curvature(probe_every="auto"), acss.Curvature()
CPU, LR, BATCH, TURN = torch.device("cpu"), 1e-3, 64, 20
GRID = (("mnist", "mlp"), ("mnist", "cnn"), ("cola", "rnn"))


def race(data: Data, family: str, name: str, steps: int) -> list[str]:
    """Four runs from the same start, which take turns so that all meet the same noise."""
    kind, options, _ = OPTIMIZERS[name]

    def base(model: nn.Module) -> Any:
        mode = peers.fastest_modes(kind, CPU)[0]
        return peers.stock(kind, model.parameters(), mode, lr=LR, **options)

    makers: dict[str, Callable[[nn.Module], Any]] = {
        "base": base,
        "foreach": lambda model: peers.ForeachAcss(base(model), list(model.buffers())),
        "every": lambda model: paper_optimizer(name, model.parameters(), LR, EVERY_STEP),
        "auto": lambda model: paper_optimizer(name, model.parameters(), LR, AUTO),
    }
    torch.manual_seed(0)
    start, batches = network(family, data), torch.randint(len(data.labels), (steps, BATCH))
    models = {label: copy.deepcopy(start) for label in makers}
    optimizers = {label: make(models[label]) for label, make in makers.items()}

    def closure(label: str, rows: Tensor) -> None:
        optimizers[label].zero_grad()
        cross_entropy(models[label](data.inputs[rows]), data.labels[rows]).backward()

    seconds = dict.fromkeys(makers, 0.0)
    for (seed, turn), label in product(enumerate(batches.split(TURN)), makers):
        torch.default_generator.manual_seed(seed)
        began = time.perf_counter()
        for rows in turn:
            optimizers[label].step(partial(closure, label, rows))
        seconds[label] += time.perf_counter() - began
    ends = (parameters_to_vector(models[label].parameters()) for label in ("every", "auto"))
    return [
        f"{seconds['base']:.2f} s",
        *(f"{seconds[label] / seconds['base']:.2f}×" for label in ("foreach", "every", "auto")),
        f"{seconds['foreach'] / seconds['auto']:.2f}×",
        f"{optimizers['auto'].stats.probes / steps:.1%}",
        str(steps - optimizers["every"].stats.capped.item()),
        "yes" if torch.equal(*ends) else "no",
    ]


def true_ratio(task: Task, model: nn.Module, batch: list[Tensor], lr: float) -> float:
    """Uncapped, and taken apart from the optimizer."""

    def gradient(own: nn.Module) -> Sequence[Tensor]:
        return torch.autograd.grad(task.loss(own, *batch), list(own.parameters()))

    grads, moved = gradient(model), copy.deepcopy(model)
    for param, grad in zip(moved.parameters(), grads, strict=True):
        param.detach().sub_(grad, alpha=lr)
    here, there = parameters_to_vector(grads), parameters_to_vector(gradient(moved))
    return (here.norm() / (here - there).norm()).item()


def sweep_run(task: Task, name: str, lr: float, rule: acss.Curvature, seed: int) -> list[float]:
    """The held-out loss, the probes, the steps that were below the cap, and those not probed."""
    torch.manual_seed(seed)
    model, batches = task.make_model(), task.batches(seed)
    optimizer, uncapped, missed = getattr(acss, name)(model.parameters(), step_size=rule), 0, 0
    for step, batch in zip(range(task.steps), batches, strict=False):
        now = optimizer.param_groups[0]["lr"] = lr * warm_up_then_decay((step + 0.5) / task.steps)
        is_uncapped = rule is AUTO and true_ratio(task, model, batch, now) < rule.r_max
        optimizer.step(lambda batch=batch: task.loss(model, *batch).backward())
        uncapped += is_uncapped
        missed += is_uncapped and not optimizer.stats.probed
    return [task.held_out_loss(model), optimizer.stats.probes.item(), uncapped, missed]


def sweep_row(task: Task, name: str, lr: float, seeds: int) -> list[str]:
    every = [sweep_run(task, name, lr, EVERY_STEP, seed)[0] for seed in range(seeds)]
    runs = [sweep_run(task, name, lr, AUTO, seed) for seed in range(seeds)]
    loss, probes, uncapped, missed = map(fmean, zip(*runs, strict=True))
    return [
        f"{fmean(every):.3f} ({min(every):.3f}–{max(every):.3f})",
        f"{loss:.3f}",
        f"{probes / task.steps:.0%}",
        f"{uncapped / task.steps:.0%}",
        f"{missed / uncapped:.1%}" if uncapped else "",
    ]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["time", "sweep"])
    parser.add_argument("--data", type=Path, required=True, help="holds mnist/ and cola/")
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=["SGD", "AdamW"])
    parser.add_argument("--steps", type=int, default=1000, help="of each timed run")
    parser.add_argument("--seeds", type=int, default=3, help="of the sweep")
    args = parser.parse_args(arguments)
    try:
        task, sets = TASKS["mlp_classifier"](args.data), {n: load(n, args.data) for n, _ in GRID}
    except FileNotFoundError as error:
        parser.error(str(error))
    if args.part == "time":
        header = ["Network", "Rule", "Base", "Foreach ACSS", "Every step", '"auto"']
        header += ["Gain on foreach", "Probes", "Steps below the cap", "Same bits"]
        rows = [
            [f"{data}, {family}", name, *race(sets[data], family, name, args.steps)]
            for (data, family), name in product(GRID, args.optimizers)
        ]
    else:
        header = ["Rule", "lr", "Loss, every step (range)", 'Loss, "auto"', "Probes"]
        header += ["Steps below the cap", "Of those, not probed"]
        rows = [
            [name, f"{lr:.1g}", *sweep_row(task, name, lr, args.seeds)]
            for name, lr in product(("SGD", "AdamW"), LRS.tolist())
        ]
    print(markdown_table(header, rows))


if __name__ == "__main__":
    main()
