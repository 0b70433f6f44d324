"""Compares AutoLR's held-out loss with a tuned grid's, and with its peers'."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import torch
from tqdm import tqdm

from benchmarks import figures
from benchmarks.convergence import methods
from benchmarks.convergence.comparison import Comparison, grid_lr
from benchmarks.convergence.tasks import HELD_OUT, TASKS, TUNING
from benchmarks.results import Results, markdown_table

# Of the grid's rates, this one has the lowest median gap on the tuning tasks.
BEST_SINGLE_LR = grid_lr(-7)
# Each column's method, and the one whose tuned loss it is set against.
COLUMNS = {
    "AutoLR(steps=N)": (methods.adamw_auto, methods.adamw, {}),
    "AutoLR()": (methods.adamw_auto_no_length, methods.adamw, {}),
    f"lr = {BEST_SINGLE_LR}": (methods.adamw, methods.adamw, {"lr": BEST_SINGLE_LR}),
    "Prodigy": (methods.prodigy, methods.adamw, {}),
    "Schedule-free": (methods.schedule_free, methods.adamw, {}),
    "SGD, AutoLR(steps=N)": (methods.sgd_auto, methods.sgd, {}),
    "SGD, AutoLR()": (methods.sgd_auto_no_length, methods.sgd, {}),
}
Gaps = dict[
    str, dict[str, float]
]  # for each task and column, the loss over the tuned one's, less 1


def summary(gaps: Gaps) -> str:
    rows = []
    for label in COLUMNS:
        column = [row[label] for row in gaps.values()]
        wins = sum(row[label] < row["Prodigy"] for row in gaps.values())
        has_rival = label != "Prodigy" and COLUMNS[label][1] is methods.adamw
        figures = f"{median(column):+.1%}", f"{max(column):+.0%}", sum(g > 0.25 for g in column)
        rows.append([label, *figures, wins if has_rival else ""])
    return markdown_table(
        [f"{len(gaps)} tasks", "Median", "Worst", "Over 25%", "Beats Prodigy"], rows
    )


def plot(parts: dict[str, Gaps], path: Path) -> None:
    figure, axes = figures.panels(1, len(parts), 11, 3.6)
    for panel, (title, gaps) in zip(axes, parts.items(), strict=True):
        for at, label in enumerate(COLUMNS):
            column = [min(100 * row[label], 1000) for row in gaps.values()]
            panel.plot(column, [at] * len(column), "o", alpha=0.45)
            panel.plot(median(column), at, "k|", markersize=18, markeredgewidth=2)
        panel.set_xscale("symlog", linthresh=10)
        ticks = [-10, 0, 10, 30, 100, 1000]
        panel.set_xticks(ticks, [*map(str, ticks[:-1]), "≥1000"])
        panel.set_yticks(range(len(COLUMNS)), list(COLUMNS))
        panel.axvline(0, color="grey", linewidth=0.8)
        panel.invert_yaxis()
        panel.set(title=title, xlabel="held-out loss over the tuned grid's, % (bar: median)")
    figures.save(figure, path)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds the public data sets")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS), metavar="TASK")
    parser.add_argument("--out", type=Path, default=Path("results/convergence"))
    args = parser.parse_args(arguments)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    results, gaps, rows = Results(args.out), Gaps(), []
    for name in tqdm(args.tasks, disable=None):
        runs = Comparison(name, args.data, results)
        try:
            tuned = {method: runs.tuned(method) for method in (methods.adamw, methods.sgd)}
        except FileNotFoundError as error:
            parser.error(str(error))
        gaps[name] = {
            label: runs.loss(method, **options) / tuned[base][0] - 1
            for label, (method, base, options) in COLUMNS.items()
        }
        best = (f"{loss:.3g} ({lr:g})" for loss, lr in tuned.values())
        rows.append([name, *best, *(f"{gap:+.0%}" for gap in gaps[name].values())])
    print(markdown_table(["Task", "AdamW, tuned (lr)", "SGD, tuned (lr)", *COLUMNS], rows))
    parts = {}
    for title, tasks in (("Held out", HELD_OUT), ("Tuning", TUNING)):
        if own := {name: row for name, row in gaps.items() if TASKS[name] in tasks}:
            parts[title] = own
            print(f"\n{title}\n{summary(own)}")
    plot(parts, args.out / "convergence.png")


if __name__ == "__main__":
    main()
