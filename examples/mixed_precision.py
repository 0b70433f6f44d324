"""float16 autocast with a GradScaler, clipping and two micro-batches a step."""

from functools import partial

import torch

import acss
from examples.toy import batches, loss_of, network

device = "cuda" if torch.cuda.is_available() else "cpu"
model, scaler = network().to(device), torch.amp.GradScaler(device)
optimizer = acss.AdamW(model.parameters(), lr=1e-2)


def closure(batch: torch.Tensor) -> torch.Tensor:
    optimizer.zero_grad()
    total = torch.zeros((), device=device)
    for micro_batch in batch.chunk(2):
        with torch.autocast(device, torch.float16):
            loss = loss_of(model, micro_batch) / 2
        scaler.scale(loss).backward()
        total += loss.detach()
    return total


for batch in batches(100).to(device):
    loss = acss.measure(optimizer, partial(closure, batch), scaler)
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
print(f"Final loss: {loss:.3f}, with {optimizer.stats.skipped} steps skipped for overflow")
