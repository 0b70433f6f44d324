"""Times what each feature costs beside its nearest alternative, with AdamW."""

import argparse
from collections.abc import Iterator
from unittest import mock

import torch

from acss_kernels import backends
from acss_kernels.backends import cuda
from benchmarks.results import markdown_table
from benchmarks.speed.cases import Case
from benchmarks.speed.shapes import SHAPES
from benchmarks.speed.timing import Timed, interleaved

CPU = torch.device("cpu")


def pairs(shapes: str) -> Iterator[tuple[str, Timed, Timed, int]]:
    """A label, two steps to compare, and how many steps a call of the first takes."""
    closure = Case(shapes).ours()
    yield (
        "`measure` + `step()` / `step(closure)`",
        Case(shapes, interface="measure").ours(),
        closure,
        1,
    )
    yield "bfloat16 / float32", Case(shapes, dtype=torch.bfloat16).ours(), closure, 1
    for rule, peer in (
        ("None", "fused AdamW"),
        ("Clipped", "`clip_grad_norm_` + fused AdamW"),
        ("AutoLR", "fused AdamW"),
    ):
        case = Case(shapes, step_size=rule)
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


def gpu_host_time(seconds: float) -> float:
    """A step on GPT-2's number of tensors, through the CUDA backend with its launches removed."""
    with (
        mock.patch.dict(SHAPES, small=[(2, 2)[: len(shape)] for shape in SHAPES["gpt2"]]),
        mock.patch.object(cuda, "launch_kernel", lambda *arguments: None),
        mock.patch.object(backends, "obstacle", lambda name, device: None),
    ):
        return interleaved({"host": Case("small").ours("cuda")}, CPU, seconds)["host"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shapes", nargs="+", choices=SHAPES, default=["mlp", "lora", "resnet50", "gpt2"]
    )
    parser.add_argument("--seconds", type=float, default=1.5, help="for each figure")
    args = parser.parse_args()
    rows: dict[str, list[str]] = {}
    for shapes in args.shapes:
        for label, ours, other, steps in pairs(shapes):
            times = interleaved({"ours": ours, "other": other}, CPU, args.seconds)
            rows.setdefault(label, [label]).append(f"{times['ours'] / steps / times['other']:.2f}")
    print(markdown_table(["Ratio of times", *args.shapes], rows.values()))
    print(*growth(args.seconds), sep="\n")
    print(f"Host time of a GPU step: {gpu_host_time(args.seconds) * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
