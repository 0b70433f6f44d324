"""A compiled loss over a model with gradient checkpointing. The optimizer needs no change."""

from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

import acss
from examples.toy import batches, loss_of, network

model = network()
optimizer = acss.AdamW(model.parameters(), lr=1e-2)


@torch.compile
def compiled_loss(batch: torch.Tensor) -> torch.Tensor:
    return checkpoint(loss_of, model, batch, use_reentrant=False)


def closure(batch: torch.Tensor) -> torch.Tensor:
    optimizer.zero_grad()
    (loss := compiled_loss(batch)).backward()
    return loss


for batch in batches(100):
    loss = optimizer.step(partial(closure, batch))
print(f"Final loss: {loss:.3f}")
