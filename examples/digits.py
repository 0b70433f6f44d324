"""Trains a network on scikit-learn's digits with ACSS, and times it against eager PyTorch."""

import copy
from functools import partial

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import trange

import acss
import acss_kernels
from benchmarks.speed.peers import EagerAcss
from benchmarks.speed.timing import interleaved

EPOCHS, HELD_OUT, LR = 20, 360, 3e-3
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
order = torch.randperm(len(digits))
images = (torch.tensor(pixels, dtype=torch.float32)[order] / 8 - 1).to(device)
labels = torch.tensor(digits)[order].to(device)


def closure(model: nn.Module, rows: Tensor) -> Tensor:
    model.zero_grad()
    loss = F.cross_entropy(model(images[rows]), labels[rows])
    loss.backward()
    return loss


layers = nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
model = nn.Sequential(*layers).to(device)
optimizer = acss.AdamW(model.parameters(), LR)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.01, EPOCHS)
for _ in (progress := trange(EPOCHS, desc="Epochs")):
    for rows in (torch.randperm(len(labels) - HELD_OUT) + HELD_OUT).split(64):
        loss = optimizer.step(partial(closure, model, rows))
    schedule.step()
    progress.set_postfix(loss=loss.item(), ratio=optimizer.stats.ratio.item())

with torch.no_grad():
    accuracy = (model(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]).float().mean()
print(f"Held-out accuracy: {accuracy:.1%}")
print(f"Backend: {acss_kernels.backend_for(device)}")

twin, batch = copy.deepcopy(model), torch.arange(64)
eager = EagerAcss(torch.optim.AdamW(twin.parameters(), optimizer.stats.lr.item(), foreach=False))
steps = {
    "ours": partial(optimizer.step, partial(closure, model, batch)),
    "eager": partial(eager.step, partial(closure, twin, batch)),
}
times = interleaved(steps, device, seconds=1)
print(
    f"Speed-up over eager PyTorch: {times['eager'] / times['ours']:.1f}× for a whole training step "
    f"({times['ours'] * 1e3:.2f} ms against {times['eager'] * 1e3:.2f} ms)"
)
