"""Trains the 12 optimizers with and without ACSS. Run it again to continue an interrupted grid."""

import argparse
import hashlib
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F
from tqdm import tqdm

import acss
from benchmarks.optimizers import OPTIMIZERS
from benchmarks.paper import grid_report
from benchmarks.paper.loading import HUB, LOCAL, Data, load
from benchmarks.paper.networks import FAMILIES, network
from benchmarks.paper.recipe import paper_optimizer
from benchmarks.results import Results


def train(data: Data, settings: dict[str, Any], device: str) -> list[float]:
    """The mean training loss of each epoch."""
    torch.manual_seed(settings["seed"])
    model = network(settings["model"], data).to(device)
    step_size = acss.Curvature() if settings["acss"] else None
    optimizer = paper_optimizer(
        settings["optimizer"], model.parameters(), settings["lr"], step_size
    )

    def closure(rows: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(data.inputs[rows].to(device)), data.labels[rows].to(device))
        loss.backward()
        return loss.detach()

    means = []
    for _ in range(settings["epochs"]):
        batches = torch.randperm(len(data.labels)).split(settings["batch"])
        # BatchNorm cannot train on a last batch of one.
        losses = [optimizer.step(partial(closure, rows)) for rows in batches if len(rows) > 1]
        means.append(torch.stack(losses).mean().item())
    return means


def run_grid(name: str, args: argparse.Namespace) -> grid_report.Curves:
    data, results = load(name, args.data), Results(args.out / "runs")
    # So that edited data does not reuse the old runs.
    digest = hashlib.sha256(data.inputs.contiguous().numpy())
    digest.update(data.labels.numpy())
    shared = {
        "data": name,
        "digest": digest.hexdigest()[:16],
        "model": args.model or ("rnn" if data.is_text else "mlp" if name == "mnist" else "cnn"),
        "epochs": args.epochs or (5 if data.is_text else 10),
        "batch": args.batch or (1024 if name == "yelp" else 64),
        "lr": args.lr,
    }
    curves: dict[tuple[str, bool], list[list[float]]] = {}
    cells = list(product(range(args.seeds), args.optimizers, (False, True)))
    for seed, optimizer, with_acss in tqdm(cells, name, disable=None):
        settings = shared | {"seed": seed, "optimizer": optimizer, "acss": with_acss}
        losses = results.get(settings, partial(train, data, settings, args.device))
        curves.setdefault((optimizer, with_acss), []).append(losses)
    return {key: np.array(runs) for key, runs in curves.items()}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+", help=f"a folder, or {', '.join([*LOCAL, *HUB])}")
    parser.add_argument("--data", type=Path, help="holds cola/ and mnist/")
    parser.add_argument("--model", choices=FAMILIES, help="by default the paper's")
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, help="by default 5 for text and 10 for images")
    parser.add_argument("--batch", type=int, help="by default 64, and 1024 for yelp")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path("results/paper"))
    args = parser.parse_args(arguments)
    for option, least in (("seeds", 1), ("epochs", 1), ("batch", 2)):
        if (value := getattr(args, option)) is not None and value < least:
            parser.error(f"--{option} must be at least {least}")
    try:
        grids = {Path(name).resolve().name: run_grid(name, args) for name in args.datasets}
    except (FileNotFoundError, ConnectionError, ValueError) as error:
        parser.error(str(error))
    for name, curves in grids.items():
        print(f"\n{name}\n{grid_report.table(name, curves)}")
        grid_report.draw_curves(name, curves, args.out / f"curves-{name}.png")
    grid_report.draw_ranks(grids, args.out / "ranks.png")


if __name__ == "__main__":
    main()
