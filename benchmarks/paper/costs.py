"""Measures the paper's Table 3 (wall time) and Table 1 (memory) on a small transformer."""

import argparse
import gc
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

import acss
from benchmarks.models import CharTransformer, cross_entropy
from benchmarks.optimizers import OPTIMIZERS
from benchmarks.results import markdown_table
from benchmarks.speed import peers
from benchmarks.speed.timing import Timed, interleaved

CPU = torch.device("cpu")
CYCLE = 10  # steps, which hold one probe at probe_every=10
Make = Callable[[Any], Any]


def contenders(name: str) -> dict[str, Make]:
    kind, options, _ = OPTIMIZERS[name]
    options = options | {"lr": 1e-4}

    def base(params: Any, mode: str = peers.fastest_modes(kind, CPU)[0]) -> Any:
        return peers.stock(kind, params, mode, **options)

    def ours(step_size: acss.StepSize) -> Make:
        return partial(getattr(acss, kind), step_size=step_size, **options)

    return {
        "Base": base,
        "Eager ACSS": lambda params: peers.EagerAcss(base(params, "loop")),
        "`probe_every=1`": ours(acss.Curvature()),
        "`probe_every=10`": ours(acss.Curvature(probe_every=CYCLE)),
        '`"auto"`': ours(acss.Curvature(probe_every="auto")),
        "`AutoLR`": ours(acss.AutoLR()),
    }


def transformer() -> CharTransformer:
    torch.manual_seed(0)
    return CharTransformer(symbols=65, length=64, width=128, depth=2)


def training_cycle(make: Make) -> Timed:
    model, tokens = transformer(), torch.randint(65, (CYCLE, 8, 65))
    optimizer = make(list(model.parameters()))

    def closure(batch: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = cross_entropy(model(batch[:, :-1]), batch[:, 1:])
        loss.backward()
        return loss

    return lambda: [optimizer.step(partial(closure, batch)) for batch in tokens]


def bytes_held(run: Timed) -> list[int]:
    """What `run` has allocated, after each allocation and release."""
    gc.collect()  # or older tensors could be released inside the profile
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    return list(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def memory(make: Make) -> tuple[float, float]:
    """What is allocated between steps and at the peak, in parameter sizes, without activations."""
    params = list(transformer().parameters())

    def closure() -> None:
        for param in params:
            param.grad = param.detach().sin()

    def train() -> None:
        optimizers.append(optimizer := make(params))
        for _ in range(CYCLE + 1):
            optimizer.step(closure)
            optimizer.zero_grad()

    optimizers: list[object] = []  # which keeps the state alive until it has been counted
    held = bytes_held(train)
    size = sum(param.nbytes for param in params)
    return held[-1] / size, max(held) / size


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS,
                        default=["SGD", "HeavyBall", "RMSProp", "AdamW"])  # fmt: skip
    parser.add_argument("--seconds", type=float, default=20, help="for each optimizer")
    args = parser.parse_args(arguments)
    times, sizes = [], []
    for name in args.optimizers:
        makers = contenders(name)
        cycles = {label: training_cycle(make) for label, make in makers.items()}
        base, *others = interleaved(cycles, CPU, args.seconds).values()
        times.append([name, f"{base / CYCLE * 1e3:.1f} ms", *(f"{t / base:.2f}×" for t in others)])
        sizes.append([name, *("{:.1f} / {:.1f}".format(*memory(m)) for m in makers.values())])
    print(markdown_table(["Training step", *makers], times), end="\n\n")
    print(markdown_table(["Between steps / peak", *makers], sizes))


if __name__ == "__main__":
    main()
