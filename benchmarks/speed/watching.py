"""Times what watching and checking the closure add to training, and a new optimizer's start."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

import acss
import acss_kernels
from benchmarks.models import cross_entropy
from benchmarks.paper.costs import bytes_held, transformer
from benchmarks.results import markdown_table
from benchmarks.speed.shapes import MODELS
from benchmarks.speed.timing import Timed

LR = 1e-4
Task = tuple[Callable[[], nn.Module], Callable[[], tuple[Tensor, Tensor]]]
TASKS: dict[str, Task] = {
    "resnet18": (
        MODELS["resnet18"].build,
        lambda: (torch.randn(4, 3, 32, 32), torch.randint(10, (4,))),
    ),
    "transformer": (transformer, lambda: (torch.randint(65, (8, 64)), torch.randint(65, (8, 64)))),
}


def closure_for(model: Any, inputs: Tensor, targets: Tensor, params: list[Any]) -> Timed:
    def closure() -> None:
        for param in params:
            param.grad = None
        cross_entropy(model(inputs), targets).backward()

    return closure


def unwatched(model: nn.Module) -> Callable[[Timed], None]:
    """The same step from the bare ops, for a caller who knows that only the buffers change."""
    params, buffers = list(model.parameters()), list(model.buffers())
    options = {"weight_decay": 0.01, "decoupled_weight_decay": True}
    state = acss_kernels.new_state("adam", params, **options)
    values, lr = acss_kernels.rule_options("adam", **options), torch.tensor(LR)
    saved = [torch.empty_like(param) for param in params]

    def step(closure: Timed) -> None:
        closure()
        grads, kept = [param.grad for param in params], [each.clone() for each in buffers]
        with torch.no_grad():
            torch.ops.acss.probe(params, grads, saved, lr)
        closure()
        with torch.no_grad():
            for buffer, value in zip(buffers, kept, strict=True):
                buffer.copy_(value)
            probe_grads = [param.grad for param in params]
            torch.ops.acss.step(params, grads, probe_grads, state, saved, "adam", lr, values)

    return step


def overhead(task: Task, compiles: bool, steps: int) -> float:
    """Both trainings take turns, step by step. A recompilation raises."""
    build, next_batch = task
    models = [build(), build()]
    params = [list(model.parameters()) for model in models]
    steppers: list[Any] = [acss.AdamW(params[0], lr=LR).step, unwatched(models[1])]
    runners = [torch.compile(model) if compiles else model for model in models]
    for runner, leaves in zip(runners, params, strict=True):
        closure_for(runner, *next_batch(), leaves)()
    totals = [0.0, 0.0]
    with torch.compiler.set_stance("fail_on_recompile"):
        for index in range(steps):
            batch = next_batch()
            for at in (index % 2, 1 - index % 2):
                start = time.perf_counter()
                steppers[at](closure_for(runners[at], *batch, params[at]))
                totals[at] += time.perf_counter() - start
    return totals[0] / totals[1] - 1


def five_steps(task: Task, optimizer_class: Any) -> float:
    model, batch = task[0](), task[1]()
    params = list(model.parameters())
    start = time.perf_counter()
    optimizer = optimizer_class(params, lr=LR)
    for _ in range(5):
        optimizer.step(closure_for(model, *batch, params))
    return time.perf_counter() - start


def extra_memory(task: Task) -> float:
    """The peak over five steps beyond fused AdamW's, in copies of the parameters."""
    makers = acss.AdamW, partial(torch.optim.AdamW, fused=True)
    ours, base = (max(bytes_held(partial(five_steps, task, make))) for make in makers)
    return (ours - base) / sum(param.nbytes for param in task[0]().parameters())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()
    rows = []
    for name in args.tasks:
        task = TASKS[name]
        starts = [
            five_steps(task, acss.AdamW) / five_steps(task, torch.optim.AdamW) for _ in range(7)
        ]
        memory = extra_memory(task)
        added = [f"{overhead(task, compiles, args.steps):+.1%}" for compiles in (False, True)]
        rows.append([name, *added, f"{median(starts):.1f}×", f"{memory:.2f}"])
    header = ["Model", "Eager", "Compiled", "First five steps", "Extra memory, in weights"]
    print(markdown_table(header, rows))


if __name__ == "__main__":
    main()
