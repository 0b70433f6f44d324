"""Draws SGD's and HeavyBall's paths on seven two-dimensional functions, with and without ACSS."""

import argparse
from collections.abc import Callable, Sequence
from math import e, pi
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

import acss
from benchmarks import figures
from benchmarks.paper.recipe import paper_optimizer
from benchmarks.results import markdown_table


def beale(x: Tensor, y: Tensor) -> Tensor:
    return (1.5 - x + x * y) ** 2 + (2.25 - x + x * y**2) ** 2 + (2.625 - x + x * y**3) ** 2


def himmelblau(x: Tensor, y: Tensor) -> Tensor:
    return (x**2 + y - 11) ** 2 + (x + y**2 - 7) ** 2


def goldstein_price(x: Tensor, y: Tensor) -> Tensor:
    first = (x + y + 1) ** 2 * (19 - 14 * x + 3 * x**2 - 14 * y + 6 * x * y + 3 * y**2)
    second = (2 * x - 3 * y) ** 2 * (18 - 32 * x + 12 * x**2 + 48 * y - 36 * x * y + 27 * y**2)
    return (1 + first) * (30 + second)


def rosenbrock(x: Tensor, y: Tensor) -> Tensor:
    return (1 - x) ** 2 + 100 * (y - x**2) ** 2


def easom(x: Tensor, y: Tensor) -> Tensor:
    return -x.cos() * y.cos() * (-((x - pi) ** 2) - (y - pi) ** 2).exp()


def ackley(x: Tensor, y: Tensor) -> Tensor:
    ripple = (((2 * pi * x).cos() + (2 * pi * y).cos()) / 2).exp()
    return 20 + e - 20 * (-0.2 * ((x**2 + y**2) / 2).sqrt()).exp() - ripple


def three_hump_camel(x: Tensor, y: Tensor) -> Tensor:
    return 2 * x**2 - 1.05 * x**4 + x**6 / 6 + x * y + y**2


class Landscape(NamedTuple):
    function: Callable[[Tensor, Tensor], Tensor]
    start: tuple[float, float]
    lr: float
    steps: int
    minimum: tuple[float, float]
    window: tuple[float, float, float, float]  # left, right, bottom, top


LANDSCAPES = {
    "Beale": Landscape(beale, (1.5, 2.5), 1e-3, 500, (3, 0.5), (-1, 4, -1, 3)),
    "Himmelblau": Landscape(himmelblau, (-4, 4), 1.5e-2, 50, (-2.805, 3.131), (-4.5, -1, 1.5, 4.5)),
    "Goldstein-Price": Landscape(
        goldstein_price, (0.5, 0), 2.5e-5, 5000, (0, -1), (-1, 1, -1.4, 0.4)
    ),
    "Rosenbrock": Landscape(rosenbrock, (-1.5, 2), 1.5e-3, 4000, (1, 1), (-2, 2, -1, 3)),
    "Easom": Landscape(easom, (pi - 1.4, pi - 1.4), 2e-3, 200, (pi, pi), (1.4, 4.2, 1.4, 4.2)),
    "Ackley": Landscape(ackley, (0.6, 0.5), 5e-3, 25, (0, 0), (-1.3, 1.3, -0.8, 1.3)),
    "Three-hump camel": Landscape(
        three_hump_camel, (1.3, 1.95), 1e-2, 300, (0, 0), (-2, 2, -1.5, 2.2)
    ),
}
STEP_SIZES = {
    "plain": None,
    "ACSS": acss.Curvature(),
    "ACSS, unnormalised": acss.Curvature(r_max=100, normalize=False),
}


def trace(landscape: Landscape, name: str, step_size: acss.StepSize | None) -> Tensor:
    point = torch.tensor(landscape.start, dtype=torch.float64, requires_grad=True)
    optimizer = paper_optimizer(name, [point], landscape.lr, step_size)

    def closure() -> None:
        optimizer.zero_grad()
        landscape.function(*point).backward()

    path = [point.tolist()]
    for _ in range(landscape.steps):
        optimizer.step(closure)
        path.append(point.tolist())
    return torch.tensor(path, dtype=torch.float64)


def draw(axes: Any, landscape: Landscape, paths: dict[str, Tensor]) -> None:
    left, right, bottom, top = landscape.window
    grid = torch.meshgrid(
        torch.linspace(left, right, 150), torch.linspace(bottom, top, 150), indexing="xy"
    )
    height = landscape.function(*grid)
    levels = height.quantile(torch.linspace(0.1, 1, 12) ** 2).unique()
    axes.contour(*grid, height, levels, colors="0.8", linewidths=0.7, linestyles="solid")
    for width, (label, path) in zip((3, 2, 1), paths.items(), strict=True):
        axes.plot(*path.T, linewidth=width, marker="o", markevery=[-1], label=label)
    axes.plot(*landscape.start, "ks", markersize=4, label="start")
    axes.plot(*landscape.minimum, "k+", markersize=12, label="minimum")
    axes.set(xlim=(left, right), ylim=(bottom, top))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--functions", nargs="+", choices=LANDSCAPES, default=list(LANDSCAPES))
    parser.add_argument("--out", type=Path, default=Path("results/paper"))
    args = parser.parse_args(arguments)
    rows = []
    for name in ("SGD", "HeavyBall"):
        figure, axes = figures.panels(2, 4, 11, 5.4)
        for title, panel in zip(tqdm(args.functions, name, disable=None), axes, strict=False):
            landscape = LANDSCAPES[title]
            paths = {label: trace(landscape, name, rule) for label, rule in STEP_SIZES.items()}
            draw(panel, landscape, paths)
            panel.set_title(title)
            rows.append([title, name, *("({:.3f}, {:.3f})".format(*p[-1]) for p in paths.values())])
        for panel in axes[len(args.functions) :]:
            panel.set_axis_off()
        axes[-1].legend(*axes[0].get_legend_handles_labels(), title=name, loc="center")
        figures.save(figure, args.out / f"paths-{name.lower()}.png")
    print(markdown_table(["End point", "Rule", *STEP_SIZES], rows))


if __name__ == "__main__":
    main()
