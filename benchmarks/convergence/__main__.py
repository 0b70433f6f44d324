"""Prints the held-out loss of AutoLR beside tuned grids, default rates and two peers."""

import argparse
from pathlib import Path
from statistics import fmean

import torch
from tqdm import tqdm

from benchmarks.convergence.tasks import TASKS, TUNING
from benchmarks.convergence.training import METHODS, train
from benchmarks.results import Results, markdown_table

POINTS_PER_DECADE = 3
DEFAULT_LRS = {"adamw": 1e-3, "sgd": 1e-3, "prodigy": 1.0, "schedule-free": 2.5e-3}


class Comparison:
    def __init__(self, name: str, data: Path, results: Results, seeds: int) -> None:
        self.name, self.task, self.results, self.seeds = name, TASKS[name](data), results, seeds

    def run(self, method: str, lr: float, seed: int) -> float:
        settings = {"task": self.name, "method": method, "lr": f"{lr:.3g}", "seed": seed}
        return self.results.get(settings, lambda: train(self.task, METHODS[method], lr, seed))[
            "loss"
        ]

    def mean(self, method: str, lr: float) -> float:
        return fmean(self.run(method, lr, seed) for seed in range(self.seeds))

    def tuned(self, method: str) -> tuple[float, float]:
        """The best mean loss and its lr: decades on one seed, then thirds of one on all."""

        def lr(point: int) -> float:
            return 10 ** (point / POINTS_PER_DECADE)

        exponents = range(-5, 0) if method == "adamw" else range(-4, 2)
        best = POINTS_PER_DECADE * min(exponents, key=lambda e: self.run(method, 10.0**e, 0))
        while True:
            better = min((best, best - 1, best + 1), key=lambda point: self.mean(method, lr(point)))
            if better == best:
                return self.mean(method, lr(best)), lr(best)
            best = better

    def row(self) -> list[str]:
        cells = [self.name + ("" if TASKS[self.name] in TUNING else " (unseen)")]
        for method in ("adamw", "sgd"):
            (best, lr), auto = self.tuned(method), self.mean(f"{method}+auto", 1.0)
            default = self.mean(method, DEFAULT_LRS[method])
            cells += [
                f"{best:.3f} ({lr:.2g})",
                f"{default:.3f}",
                f"{auto:.3f} ({auto / best - 1:+.0%})",
            ]
        return cells + [f"{self.mean(m, DEFAULT_LRS[m]):.3f}" for m in ("prodigy", "schedule-free")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, required=True, help="holds mnist/ and tinyshakespeare/"
    )
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("results/convergence"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    results = Results(args.out)
    try:
        rows = [Comparison(name, args.data, results, args.seeds).row() for name in tqdm(args.tasks)]
    except FileNotFoundError as error:
        parser.error(str(error))
    columns = [f"{m} {c}" for m in ("AdamW", "SGD") for c in ("tuned (lr)", "1e-3", "AutoLR")]
    print(markdown_table(["Task", *columns, "Prodigy", "Schedule-free"], rows))


if __name__ == "__main__":
    main()
