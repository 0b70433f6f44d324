"""Times what each feature costs beside its nearest alternative, with AdamW."""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import nn

import acss
from benchmarks.results import markdown_table
from benchmarks.speed.cases import Case
from benchmarks.speed.shapes import NAMES, SHAPES
from benchmarks.speed.timing import Timed, interleaved

CPU = torch.device("cpu")


def pairs(shapes: str, device: str) -> Iterator[tuple[str, Timed, Timed, int]]:
    """A label, two steps to compare, and how many steps a call of the first takes."""
    case_with = partial(Case, shapes, device=device)
    closure = case_with().ours()
    yield (
        "`measure` + `step()` / `step(closure)`",
        case_with(interface="measure").ours(),
        closure,
        1,
    )
    yield "bfloat16 / float32", case_with(dtype=torch.bfloat16).ours(), closure, 1
    for rule, peer in (
        ("None", "fused AdamW"),
        ("Clipped", "`clip_grad_norm_` + fused AdamW"),
        ("AutoLR", "fused AdamW"),
        ("SharpnessAware", "foreach SAM + fused AdamW"),
    ):
        case = case_with(step_size=rule)
        yield f"`{rule}` / {peer}", case.ours(), case.peer("fused"), case.steps_per_call


def growth(seconds: float) -> Iterator[str]:
    for label, small, large in (
        ("tensors", [(64,)] * 2000, [(64,)] * 20_000),
        ("elements", [(200_000,)] * 100, [(2_000_000,)] * 100),
    ):
        with mock.patch.dict(SHAPES, small=small, large=large):
            times = interleaved(
                {name: Case(name).ours() for name in ("small", "large")}, CPU, seconds
            )
        yield f"Ten times the {label}: {times['large'] / times['small']:.1f}× the time"


def beyond_the_closure(case: Case, seconds: float) -> float:
    """A probing step's time, less that of handing over the gradients twice."""
    params, grads, _ = case.tensors(case.module())

    def hand_over() -> None:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad

    times = interleaved({"step": case.ours(), "closure": hand_over}, CPU, seconds)
    return times["step"] - 2 * times["closure"]


def time_per_tensor(seconds: float) -> float:
    return beyond_the_closure(Case("tiny-5000"), seconds) / len(SHAPES["tiny-5000"])


def sparse_step(make: Any) -> Timed:
    """Steps a table of a million rows, of which the gradient holds 512."""
    table = nn.Embedding(1_000_000, 32, sparse=True)
    optimizer = make(table.parameters(), lr=1e-3)
    table(torch.randint(1_000_000, (512,))).square().sum().backward()
    assert table.weight.grad is not None
    grads = [table.weight.grad, table.weight.grad / 2]

    def closure() -> None:
        table.weight.grad = grads[getattr(optimizer, "probing", False)]

    return partial(optimizer.step, closure)


def sparse_steps(seconds: float) -> Iterator[str]:
    for name in ("SGD", "Adagrad"):
        makers = {
            "torch": getattr(torch.optim, name),
            "plain": partial(getattr(acss, name), step_size=None),
            "probing": getattr(acss, name),
        }
        times = interleaved({key: sparse_step(make) for key, make in makers.items()}, CPU, seconds)
        plain, probing = (times[key] / times["torch"] for key in ("plain", "probing"))
        yield (
            f"Sparse {name}: {plain:.1f}× torch.optim's {times['torch'] * 1e6:.0f} µs, "
            f"and {probing:.1f}× with a probe"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shapes", nargs="+", choices=NAMES, default=["mlp", "lora", "resnet50", "gpt2"]
    )
    parser.add_argument("--device", default="cpu", help="any other prints the first table alone")
    parser.add_argument("--seconds", type=float, default=1.5, help="for each figure")
    args = parser.parse_args()
    device = torch.device(args.device)
    rows: dict[str, list[str]] = {}
    for shapes in args.shapes:
        for label, ours, other, steps in pairs(shapes, args.device):
            times = interleaved({"ours": ours, "other": other}, device, args.seconds)
            rows.setdefault(label, [label]).append(f"{times['ours'] / steps / times['other']:.2f}")
    print(markdown_table(["Ratio of times", *args.shapes], rows.values()))
    if device != CPU:
        return
    print(*growth(args.seconds), sep="\n")
    print(f"Per tensor, beyond the closure: {time_per_tensor(args.seconds) * 1e6:.2f} µs")
    print(*sparse_steps(args.seconds), sep="\n")


if __name__ == "__main__":
    main()
