"""accelerate's loop. `acss.measure` sees through its optimizer wrapper and finds its scaler."""

from functools import partial

import torch
from accelerate import Accelerator

import acss
from examples.toy import batches, loss_of, network

accelerator, model = Accelerator(), network()
model, optimizer = accelerator.prepare(model, acss.AdamW(model.parameters(), lr=1e-2))


def closure(batch: torch.Tensor) -> torch.Tensor:
    optimizer.zero_grad()
    accelerator.backward(loss := loss_of(model, batch))
    return loss


for batch in batches(100, seed=accelerator.process_index).to(accelerator.device):
    loss = acss.measure(optimizer, partial(closure, batch))
    optimizer.step()
accelerator.print(f"Final loss: {loss:.3f}")
