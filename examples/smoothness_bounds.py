"""Draws the gap of logistic regression under strongly adapted and Polyak steps, with its bounds."""

import argparse
from itertools import accumulate
from pathlib import Path

import torch
from torch.nn import functional as F

import acss
from acss import smoothness
from benchmarks import figures, local_data

GAMMA = 1.5
RIDGES = {"ionosphere": 1e-3, "mammographic": 0.0}  # without one, ionosphere has no minimiser


class Problem:
    def __init__(self, x: torch.Tensor, y: torch.Tensor, ridge: float) -> None:
        self.x, self.y, self.ridge = x, y, ridge
        best = x.new_zeros(x.shape[1])
        for _ in range(20):  # Newton's method
            hessian = torch.autograd.functional.hessian(self.loss, best)
            best = best - torch.linalg.solve(hessian, torch.func.grad(self.loss)(best))
        self.f_star, self.radius_squared = self.loss(best).item(), best.square().sum().item()
        self.lipschitz = torch.linalg.matrix_norm(x, 2).item() ** 2 / (4 * len(x)) + ridge

    def loss(self, w: torch.Tensor) -> torch.Tensor:
        return -F.logsigmoid(self.y * (self.x @ w)).mean() + self.ridge / 2 * w.square().sum()

    def record(self, step_size: acss.StepSize, steps: int) -> list[smoothness.Segment]:
        w = self.x.new_zeros(self.x.shape[1], requires_grad=True)
        recorder = smoothness.Recorder(acss.SGD([w], step_size=step_size), path_points=1)

        def closure() -> torch.Tensor:
            w.grad = None
            (loss := self.loss(w)).backward()
            return loss

        for _ in range(steps):
            recorder.step(closure)
        return recorder.segments


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, required=True, help="holds ionosphere/, mammographic/")
parser.add_argument("--out", type=Path, default=Path("results/smoothness.png"))
args = parser.parse_args()
figure, axes = figures.panels(1, 2, 10, 3.8)
for (name, ridge), steps, panel in zip(RIDGES.items(), (200, 50), axes, strict=True):
    try:
        problem = Problem(*local_data.logistic_problem(args.data, name), ridge)
    except FileNotFoundError as error:
        parser.error(str(error))
    radius, counts = problem.radius_squared, range(1, steps + 1)
    adapted = problem.record(acss.StronglyAdapted(rtol=1e-6), steps)
    polyak = problem.record(acss.Polyak(problem.f_star, GAMMA), steps)
    for label, segments, bound in (
        (
            "Strongly adapted",
            adapted,
            smoothness.strongly_adapted_bound(adapted, radius, "pointwise"),
        ),
        ("Polyak", polyak, smoothness.polyak_bound(polyak, radius, "pointwise", GAMMA)),
    ):
        gaps = list(accumulate((s.next_loss - problem.f_star for s in segments), min))
        (line,) = panel.semilogy(counts, gaps, label=label)
        panel.semilogy(counts, bound, "--", color=line.get_color(), label=f"{label}: bound")
    bound = smoothness.lipschitz_bound(steps, radius, problem.lipschitz)
    panel.semilogy(counts, bound, "k:", label="L-smooth bound")
    panel.set(title=name, xlabel="steps", ylabel="smallest f − f*")
axes[1].legend()
figures.save(figure, args.out)
