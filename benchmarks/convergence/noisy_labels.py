"""Trains a network on digits of which 40% have a random label, with and without SAM."""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

import acss
from benchmarks import local_data
from benchmarks.models import cross_entropy, mlp
from benchmarks.results import markdown_table

TRAINING_ROWS, NOISY_SHARE, BATCH = 4000, 0.4, 64
# Each row's rho and epochs. The second has as many gradient evaluations as SAM.
RUNS = {
    "SGD": (None, 40),
    "SGD, twice as long": (None, 80),
    "SAM, rho = 0.05": (0.05, 40),
    "SAM, rho = 0.2": (0.2, 40),
}


def accuracies(
    pixels: Tensor, labels: Tensor, rho: float | None, epochs: int, seed: int
) -> list[float]:
    """After each epoch, on the held-out images with their true labels."""
    torch.manual_seed(seed)
    is_noisy = torch.rand(len(labels)) < NOISY_SHARE
    noisy = torch.where(is_noisy, torch.randint(10, labels.shape), labels)
    model, rule = mlp(784, 256, 10), rho and acss.SharpnessAware(rho)
    optimizer = acss.SGD(model.parameters(), 0.03, momentum=0.9, step_size=rule)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)

    def closure(rows: Tensor) -> None:
        optimizer.zero_grad()
        cross_entropy(model(pixels[rows]), noisy[rows]).backward()

    found = []
    for _ in range(epochs):
        for rows in torch.randperm(TRAINING_ROWS).split(BATCH):
            optimizer.step(partial(closure, rows))
        schedule.step()
        with torch.no_grad():
            is_right = model(pixels[-2000:]).argmax(1) == labels[-2000:]
        found.append(is_right.float().mean().item())
    return found


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds mnist/")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args(arguments)
    try:
        pixels, labels = local_data.mnist(args.data)
    except FileNotFoundError as error:
        parser.error(str(error))
    rows = []
    for label, settings in RUNS.items():
        runs = [accuracies(pixels, labels, *settings, seed) for seed in range(args.seeds)]
        last = [run[-1] for run in runs]
        spread = f"{min(last):.1%}–{max(last):.1%}"
        rows.append([label, f"{fmean(last):.1%} ({spread})", f"{fmean(map(max, runs)):.1%}"])
    print(markdown_table(["Held-out accuracy", "At the end (range)", "At the best epoch"], rows))


if __name__ == "__main__":
    main()
