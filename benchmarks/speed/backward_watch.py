"""Times what watching the backward pass adds to a step, on a model so small that it shows."""

import argparse
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import acss
from acss.probe.backward import ModeInBackward
from benchmarks.results import markdown_table
from benchmarks.speed.timing import interleaved

Forward = Callable[[Tensor], Tensor]


def sharded(model: nn.Sequential) -> Forward:
    mesh = init_device_mesh("cpu", (1,))
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)
    return model


WRAPPERS: dict[str, Callable[[nn.Sequential], Forward]] = {
    "None": lambda model: model,
    "Gradient checkpointing": lambda model: partial(checkpoint, model, use_reentrant=False),
    "DDP": nn.parallel.DistributedDataParallel,
    "FSDP2": sharded,
}


def added_time(wrap: Callable[[nn.Sequential], Forward], seconds: float) -> float:
    layers = (nn.TransformerEncoderLayer(32, 2, 64, batch_first=True) for _ in range(6))
    model, inputs = nn.Sequential(*layers), torch.randn(2, 8, 32)
    forward = wrap(model)
    optimizer = acss.AdamW(model.parameters(), lr=1e-4)

    def watched() -> None:
        optimizer.step(lambda: forward(inputs).square().mean().backward())

    def unwatched() -> None:
        with mock.patch.object(ModeInBackward, "run", lambda _, backward: backward()):
            watched()

    times = interleaved({"on": watched, "off": unwatched}, torch.device("cpu"), seconds)
    return times["on"] / times["off"] - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15)
    seconds = parser.parse_args().seconds
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    rows = [[name, f"{added_time(wrap, seconds):+.0%}"] for name, wrap in WRAPPERS.items()]
    dist.destroy_process_group()
    print(markdown_table(["Wrapper", "Added time"], rows))


if __name__ == "__main__":
    main()
