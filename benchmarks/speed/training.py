"""Times whole training steps of real models, in bfloat16 autocast, beside stock PyTorch's."""

import argparse
import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import acss
from benchmarks.models import cross_entropy
from benchmarks.results import markdown_table
from benchmarks.speed import peers
from benchmarks.speed.shapes import MODELS
from benchmarks.speed.timing import Timed, interleaved

LR = 1e-4
_STEPS_PER_CALL = 4  # so that a GPU's host can run ahead, as it does in training
Batch = tuple[Tensor, Tensor]
BATCHES: dict[str, Callable[[int], Batch]] = {
    "gpt2": lambda size: (torch.randint(50257, (size, 512)), torch.randint(50257, (size, 512))),
    "resnet50": lambda size: (torch.randn(8 * size, 3, 224, 224), torch.randint(1000, (8 * size,))),
}


def _fused(model: nn.Module) -> torch.optim.Optimizer:
    return peers.stock("AdamW", model.parameters(), "fused", lr=LR)


def _ours(model: nn.Module, **options: Any) -> torch.optim.Optimizer:
    return acss.AdamW(model.parameters(), LR, **options)


OPTIMIZERS: dict[str, Callable[[nn.Module], Any]] = {
    "fused AdamW": _fused,
    "`None`": partial(_ours, step_size=None),
    "`None`, int8": partial(_ours, step_size=None, state_dtype=torch.int8),
    "`AutoLR`": partial(_ours, step_size=acss.AutoLR()),
    "`Curvature`": partial(_ours, step_size=acss.Curvature()),
    "foreach ACSS": lambda model: peers.ForeachAcss(_fused(model), list(model.buffers())),
    "`SharpnessAware`": partial(_ours, step_size=acss.SharpnessAware()),
    "foreach SAM": lambda model: peers.ForeachSam(_fused(model), list(model.buffers())),
}


def training(model: nn.Module, optimizer: Any, batch: Batch) -> Timed:
    inputs, targets = batch

    def closure() -> None:
        optimizer.zero_grad()
        with torch.autocast(inputs.device.type, torch.bfloat16):
            loss = cross_entropy(model(inputs), targets)
        loss.backward()

    return lambda: [optimizer.step(closure) for _ in range(_STEPS_PER_CALL)]


def step_times(name: str, size: int, device: torch.device, seconds: float) -> dict[str, float]:
    with device:
        model, batch = MODELS[name].build(), BATCHES[name](size)
    for matrix in (param for param in model.parameters() if param.ndim == 2):
        nn.init.normal_(matrix, std=0.02)
    model = model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    contenders = {}
    for label, make in OPTIMIZERS.items():
        own = copy.deepcopy(model)
        contenders[label] = training(own, make(own), batch)
    times = interleaved(contenders, device, seconds)
    return {label: time / _STEPS_PER_CALL for label, time in times.items()}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=BATCHES, default=list(BATCHES))
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--size", type=int, default=16, help="sequences, or eights of images")
    parser.add_argument("--seconds", type=float, default=5, help="for each model")
    args = parser.parse_args(arguments)
    rows = []
    for name in args.models:
        times = step_times(name, args.size, args.device, args.seconds)
        base = times.pop("fused AdamW")
        rows.append([name, f"{base * 1e3:.3g} ms", *(f"{t / base:.3f}×" for t in times.values())])
    print(markdown_table(["Model", *OPTIMIZERS], rows))


if __name__ == "__main__":
    main()
