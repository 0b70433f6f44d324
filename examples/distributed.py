"""DDP, then FSDP2: `torchrun --standalone --nproc-per-node 2 -m examples.distributed`."""

import os
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import acss
from examples.toy import batches, loss_of, network


def closure(model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
    model.zero_grad()
    (loss := loss_of(model, batch)).backward()
    return loss


dist.init_process_group("gloo")  # on GPUs: "nccl", and a "cuda" mesh
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
for name, wrap in (("DDP", DistributedDataParallel), ("FSDP2", partial(fully_shard, mesh=mesh))):
    model = wrap(network())
    optimizer = acss.AdamW(model.parameters(), lr=1e-2)
    for batch in batches(100, seed=dist.get_rank()):
        loss = optimizer.step(partial(closure, model, batch))
    if dist.get_rank() == 0:
        print(f"Final loss: {loss:.3f} under {name}", flush=True)
dist.barrier()
dist.destroy_process_group()
# Gloo aborts if Python shuts down while its thread is still letting go of a tensor.
os._exit(0)
