"""Compares the held-out loss with 16-bit and 8-bit state to that with float32 state."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median

import torch
from tqdm import tqdm

from benchmarks.convergence import methods
from benchmarks.convergence.comparison import Comparison
from benchmarks.convergence.tasks import TASKS
from benchmarks.results import Results, markdown_table

STATES = ("bfloat16", "int8")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds the public data sets")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS), metavar="TASK")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("results/convergence"))
    args = parser.parse_args(arguments)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    rows, found = [], {state: list[tuple[float, bool]]() for state in STATES}
    for name in tqdm(args.tasks, disable=None):
        runs = Comparison(name, args.data, Results(args.out))
        try:
            lr = runs.tuned(methods.adamw)[1]
        except FileNotFoundError as error:
            parser.error(str(error))
        wide = runs.losses(methods.adamw, args.seeds, lr=lr)
        spread = (max(wide) - min(wide)) / fmean(wide)
        for state in STATES:
            gap = runs.loss(methods.adamw_narrow, args.seeds, lr=lr, state=state) / fmean(wide) - 1
            found[state].append((gap, gap <= max(0.01, spread)))
        gaps = (f"{found[state][-1][0]:+.1%}" for state in STATES)
        rows.append([name, f"{fmean(wide):.3g}", f"{spread:.1%}", *gaps])
    print(markdown_table(["Task", "float32", "Its seeds' range", *STATES], rows))
    for state, own in found.items():
        print(
            f"{state}: a median of {median(gap for gap, _ in own):+.2%}, and within 1% or the "
            f"seeds' range on {sum(is_near for _, is_near in own)} of {len(own)} tasks"
        )


if __name__ == "__main__":
    main()
