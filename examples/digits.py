"""Trains a network on scikit-learn's digits with ACSS, in a race with stock PyTorch's fastest."""

import copy
import time
from functools import partial
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector
from tqdm import trange

import acss
import acss_kernels
from benchmarks.speed.peers import ForeachAcss

EPOCHS, HELD_OUT, LR = 30, 360, 1e-3
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
order = torch.randperm(len(digits))
images = (torch.tensor(pixels, dtype=torch.float32)[order] / 8 - 1).to(device)
labels = torch.tensor(digits)[order].to(device)

layers = nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
ours = nn.Sequential(*layers).to(device)
stock, every_step = copy.deepcopy(ours), copy.deepcopy(ours)
runs: dict[str, tuple[nn.Module, Any]] = {
    "PyTorch, foreach and fused": (
        stock,
        ForeachAcss(torch.optim.SGD(stock.parameters(), LR, 0.9, fused=True)),
    ),
    "acss, probing every step": (every_step, acss.SGD(every_step.parameters(), LR, 0.9)),
    'acss, probe_every="auto"': (
        ours,
        acss.SGD(ours.parameters(), LR, 0.9, step_size=acss.Curvature(probe_every="auto")),
    ),
}


def closure(model: nn.Module, optimizer: Any, rows: Tensor) -> Tensor:
    optimizer.zero_grad()
    loss = F.cross_entropy(model(images[rows]), labels[rows])
    loss.backward()
    return loss


seconds = dict.fromkeys(runs, 0.0)
for _ in trange(EPOCHS, desc="Epochs"):
    batches = (torch.randperm(len(labels) - HELD_OUT) + HELD_OUT).split(64)
    for name, (model, optimizer) in runs.items():  # in turns, so that all meet the same noise
        start = time.perf_counter()
        for rows in batches:
            loss = optimizer.step(partial(closure, model, optimizer, rows))
        loss.item()  # which waits for a GPU
        seconds[name] += time.perf_counter() - start

for name, (model, _) in runs.items():
    accuracy = (model(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]).float().mean()
    print(f"{name:27} {seconds[name]:5.2f} s to train, held-out accuracy {accuracy:.1%}")
theirs, probed, auto = (parameters_to_vector(model.parameters()) for model, _ in runs.values())
stock_seconds, _, our_seconds = seconds.values()
print(f"Speed-up over PyTorch: {stock_seconds / our_seconds:.1f}×")
print(f"Probes: {optimizer.stats.probes} in {EPOCHS * len(batches)} steps")
print(f"Same weights as with a probe on every step, bit for bit: {torch.equal(auto, probed)}")
print(
    f"Distance from PyTorch's weights: {(auto - theirs).norm() / theirs.norm():.1e} of their norm"
)
print(f"Backend: {acss_kernels.backend_for(device)}")
